/* The kernels of an integer model from nuq_observers. C99, with no floating point and no heap.
 *
 * The model's source first defines these:
 *
 *   NUQ_VALUE_BITS 16, or 32 if a level needs that
 *   NUQ_SHIFTS     1 if products with weights are shifts and adds
 *   NUQ_RUN        how many sums are requantized at once, at most
 *
 * The exporter has proved that no sum overflows 32 bits, on any input. */

#include <stddef.h>
#include <stdint.h>

#if NUQ_VALUE_BITS == 16
typedef int16_t nuq_value;
#else
typedef int32_t nuq_value;
#endif

/* One copy of each function serves all layers. */
#if defined(__GNUC__) && __GNUC__ >= 8 && !defined(__clang__)
#define NUQ_FUNCTION static __attribute__((noipa, unused))
#elif defined(__GNUC__)
#define NUQ_FUNCTION static __attribute__((noinline, unused))
#else
#define NUQ_FUNCTION static
#endif

/* GCC rewrites the variables of a tight loop for the worse, unless it cannot see how they move. */
#ifdef __GNUC__
#define NUQ_HIDE(variable) __asm__("" : "+r"(variable))
#else
#define NUQ_HIDE(variable) (void)0
#endif

static inline int32_t nuq_min(int32_t a, int32_t b) { return a < b ? a : b; }
static inline int32_t nuq_max(int32_t a, int32_t b) { return a > b ? a : b; }

/* C leaves x >> by to the compiler if x is negative. This is one instruction all the same. */
#define NUQ_FLOOR_SHIFT(x, by) ((x) < 0 ? ~(~(x) >> (by)) : (x) >> (by))

/* Where a tensor's codes lie, all in bits. Codes are packed least significant bit first. */
typedef struct {
    uint32_t bits, first, channel, row, column;
} nuq_view;

static inline uint32_t nuq_at(const nuq_view *view, int32_t channel, int32_t row, int32_t column) {
    return view->first + (uint32_t)channel * view->channel + (uint32_t)row * view->row +
           (uint32_t)column * view->column;
}

/* A tensor's codes have 1, 2, 4 or 8 bits, and so lie within a byte. Weights may have any. */
static inline uint32_t nuq_get(const uint8_t *data, uint32_t at, uint32_t bits) {
    return (uint32_t)data[at >> 3] >> (at & 7) & ((UINT32_C(1) << bits) - 1);
}

static inline void nuq_put(uint8_t *data, uint32_t at, uint32_t bits, uint32_t code) {
    const uint32_t mask = ((UINT32_C(1) << bits) - 1) << (at & 7);
    data[at >> 3] = (uint8_t)((data[at >> 3] & ~mask) | code << (at & 7));
}

/* Code i stands for origin + levels[i]. Codes of 8 bits may have no levels: it is origin + i. */
typedef struct {
    nuq_view view;
    const nuq_value *levels;
    int32_t origin;
} nuq_input;

/* Decodes `count` values, of which there is at least one, that lie `stride` bits apart. */
NUQ_FUNCTION void nuq_load(const nuq_input *input, const uint8_t *data, uint32_t at,
                           uint32_t stride, nuq_value *values, int32_t count) {
    const nuq_value *const levels = input->levels, *const end = values + count;
    const uint32_t bits = input->view.bits, mask = (UINT32_C(1) << bits) - 1;
    const int32_t origin = input->origin;
    const uint8_t *bytes = data + (at >> 3);
    size_t i = 0;
    if (!levels) {
        do *values++ = (nuq_value)(origin + bytes[i]), i += stride >> 3;
        while (values != end);
    } else if (bits == 8) {
        do *values++ = (nuq_value)(origin + levels[bytes[i]]), i += stride >> 3;
        while (values != end);
    } else if (bits == 4 && stride == 4 && at % 8 == 0 && count % 2 == 0 && origin == 0) {
        do {
            const uint32_t pair = *bytes++;
            *values++ = levels[pair & 15];
            NUQ_HIDE(values);
            *values++ = levels[pair >> 4];
        } while (values != end);
    } else if (stride == bits) {
        uint32_t held = 8 - at % 8, word = (uint32_t)*bytes++ >> at % 8;
        do {
            if (held < bits) word |= (uint32_t)*bytes++ << held, held += 8;
            *values++ = (nuq_value)(origin + levels[word & mask]);
            word >>= bits, held -= bits;
        } while (values != end);
    } else {
        do *values++ = (nuq_value)(origin + levels[nuq_get(data, at, bits)]), at += stride;
        while (values != end);
    }
}

/* `scale` is multiplier * 256 + shift. */
typedef struct {
    int32_t bias, scale;
} nuq_channel;

/* A sum's code is the number of thresholds that (sum + bias) * multiplier >> shift reaches, kept
 * within the limits. Each array has a row for each channel, or with a step of 0 one for all.
 *
 * If there are short or long thresholds, they are searched. Otherwise threshold i is
 * origin + edges[i], and `cells` has the code at the start of each 2^cell_bits values from the
 * origin on. Even levels need neither: each cell is one code. */
typedef struct {
    nuq_view view;
    const nuq_channel *channels;
    const uint8_t *limits;
    const int16_t *short_thresholds;
    const int32_t *long_thresholds;
    const uint16_t *edges;
    const uint8_t *cells;
    int32_t channel_step, limit_step, threshold_step, origin, cell_bits;
} nuq_output;

/* The definition. */
NUQ_FUNCTION int32_t nuq_search(const nuq_output *output, int32_t channel, int32_t sum) {
    const nuq_channel own = output->channels[channel * output->channel_step];
    const uint8_t *limits = output->limits + channel * output->limit_step;
    const int64_t product = ((int64_t)sum + own.bias) * NUQ_FLOOR_SHIFT(own.scale, 8);
    const int64_t scaled = NUQ_FLOOR_SHIFT(product, own.scale & 255);
    int32_t low = limits[0], high = limits[1];
    while (low < high) {
        const int32_t middle = (low + high) >> 1, i = channel * output->threshold_step + middle;
        const int32_t *const wide = output->long_thresholds;
        if (scaled >= (wide ? wide[i] : output->short_thresholds[i])) low = middle + 1;
        else high = middle;
    }
    return low;
}

static inline int32_t nuq_scaled(int32_t sum, int32_t multiplier, int32_t shift) {
    const int64_t product = (int64_t)sum * multiplier;
    const int32_t half = (int32_t)NUQ_FLOOR_SHIFT(product, 32);
    return NUQ_FLOOR_SHIFT(half, shift);
}

/* The same codes, in place of the sums, from the upper half of each product. */
NUQ_FUNCTION void nuq_requantize(const nuq_output *output, int32_t channel, int32_t *sums,
                                 const int32_t *end) {
    const nuq_channel own = output->channels[channel * output->channel_step];
    const uint8_t *const limits = output->limits + channel * output->limit_step;
    const int32_t multiplier = own.scale & ~INT32_C(255), least = limits[0], most = limits[1];
    const int32_t origin = output->origin, cell_bits = output->cell_bits;
    int32_t bias = own.bias, shift = (own.scale & 255) - 24;
    if (shift < 0) { /* What saturates here lies far beyond all thresholds. */
        const int32_t bound = INT32_C(1) << (30 + shift), gain = INT32_C(1) << -shift;
        for (int32_t *sum = sums; sum != end; ++sum)
            *sum = nuq_max(nuq_min(*sum + bias, bound), -bound) * gain;
        bias = shift = 0;
    }
    if (output->cells && least < most) {
        const uint16_t *const edges = output->edges;
        const uint8_t *const cells = output->cells;
        const int32_t low = edges[least], high = edges[most - 1];
        do {
            const int32_t scaled = nuq_scaled(*sums + bias, multiplier, shift) - origin;
            int32_t code = least;
            if (scaled >= high) code = most;
            else if (scaled >= low)
                for (code = cells[scaled >> cell_bits]; scaled >= edges[code]; ++code)
                    NUQ_HIDE(code);
            *sums++ = code;
        } while (sums != end);
    } else {
        const int32_t start = origin - (INT32_C(1) << cell_bits);
        do {
            const int32_t scaled = nuq_scaled(*sums + bias, multiplier, shift) - start;
            *sums++ = nuq_max(nuq_min(NUQ_FLOOR_SHIFT(scaled, cell_bits), most), least);
        } while (sums != end);
    }
}

/* Writes the codes of `count` sums of one channel, one column apart. It spoils the sums. */
NUQ_FUNCTION void nuq_store(const nuq_output *output, uint8_t *data, uint32_t at, int32_t channel,
                            int32_t *sums, int32_t count) {
    const int32_t *const end = sums + count;
    if (output->short_thresholds || output->long_thresholds) {
        for (int32_t i = 0; i < count; ++i) sums[i] = nuq_search(output, channel, sums[i]);
    } else {
        nuq_requantize(output, channel, sums, end);
    }
    const uint32_t bits = output->view.bits, stride = output->view.column;
    size_t i = at >> 3;
    if (bits == 8) {
        do data[i] = (uint8_t)*sums++, i += stride >> 3;
        while (sums != end);
    } else if (stride % 8 == 0) {
        const uint32_t by = at & 7, others = ~(((UINT32_C(1) << bits) - 1) << by);
        do data[i] = (uint8_t)((data[i] & others) | (uint32_t)*sums++ << by), i += stride >> 3;
        while (sums != end);
    } else {
        do nuq_put(data, at, bits, (uint32_t)*sums++), at += stride;
        while (sums != end);
    }
}

/* How a kernel moves along one dimension. The inputs lie `spacing` apart, with zeros between. */
typedef struct {
    int32_t inputs, outputs, size, stride, dilation, padding, spacing;
} nuq_window;

/* The input that a tap of an output reads, or -1 for a zero. */
static inline int32_t nuq_source(const nuq_window *window, int32_t output, int32_t tap) {
    int32_t place = output * window->stride + tap * window->dilation - window->padding;
    if (window->spacing > 1) place = place % window->spacing ? -1 : place / window->spacing;
    return place >= 0 && place < window->inputs ? place : -1;
}
