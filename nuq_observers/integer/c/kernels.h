/* The operators of an integer model from nuq_observers. C99, with no floating point and no heap.
 *
 * A tensor is an array of codes, one in each byte, in row-major order. The exporter has proved
 * that no sum here overflows 32 bits, on any input. */

#ifndef NUQ_KERNELS_V1_H
#define NUQ_KERNELS_V1_H

#include <stddef.h>
#include <stdint.h>

/* Constants are stored in the narrowest type that holds them. One of the pointers is set. */
typedef struct {
    const uint8_t *u8;
    const int8_t *i8;
    const int16_t *i16;
    const int32_t *i32;
} nuq_array;

static inline int32_t nuq_at(const nuq_array *array, int32_t i) {
    if (array->i16) return array->i16[i];
    if (array->i32) return array->i32[i];
    return array->u8 ? (int32_t)array->u8[i] : (int32_t)array->i8[i];
}

/* A sum's code is the number of its channel's thresholds that sign * sum + bias reaches. */
typedef struct {
    nuq_array signs, bias, thresholds;
    int32_t channels, count;
    int32_t run; /* How many neighbouring values share a channel. */
} nuq_rounding;

static inline uint8_t nuq_round(const nuq_rounding *r, int32_t channel, int32_t sum) {
    const int32_t sign = nuq_at(&r->signs, channel);
    const int32_t value = (sign > 0 ? sum : sign < 0 ? -sum : 0) + nuq_at(&r->bias, channel);
    const int32_t first = channel * r->count;
    int32_t low = 0, high = r->count;
    while (low < high) {
        const int32_t middle = (low + high) >> 1;
        if (value >= nuq_at(&r->thresholds, first + middle)) low = middle + 1;
        else high = middle;
    }
    return (uint8_t)low;
}

static inline int32_t nuq_channel(const nuq_rounding *r, int32_t place) {
    return place / r->run % r->channels;
}

/* Codes are packed at their width, least significant bit first. */
static inline uint8_t nuq_unpack(const uint8_t *packed, uint32_t bits, uint32_t index) {
    const uint32_t first = index * bits, byte = first >> 3, shift = first & 7;
    uint32_t word = packed[byte];
    if (shift + bits > 8) word |= (uint32_t)packed[byte + 1] << 8;
    return (uint8_t)((word >> shift) & ((UINT32_C(1) << bits) - 1));
}

/* How a kernel moves along one dimension. */
typedef struct {
    int32_t inputs, outputs, size, stride, dilation, padding;
} nuq_window;

/* Defines a convolution in which TIMES(code, x) is a weight's product with an input. A Linear is
 * one with a kernel of 1 x 1, for each of its rows. `row` has room for one channel's weights. */
typedef struct {
    const uint8_t *weights;
    int32_t weight_bits, rows, groups, group_inputs, group_outputs;
    nuq_window down, across;
    nuq_array levels;
    nuq_rounding rounding;
} nuq_product;

#define NUQ_DEFINE_PRODUCT(NAME, TIMES)                                                            \
    static void NAME(const nuq_product *p, const uint8_t *in, uint8_t *out, uint8_t *row) {        \
        const nuq_window down = p->down, across = p->across;                                       \
        const int32_t columns = p->group_inputs * down.size * across.size;                         \
        const int32_t plane = down.inputs * across.inputs, places = down.outputs * across.outputs; \
        const int32_t channels = p->groups * p->group_outputs;                                     \
        for (int32_t channel = 0; channel < channels; ++channel) {                                 \
            for (int32_t i = 0; i < columns; ++i)                                                  \
                row[i] = nuq_unpack(p->weights, (uint32_t)p->weight_bits,                          \
                                    (uint32_t)(channel * columns + i));                            \
            for (int32_t n = 0; n < p->rows * places; ++n) {                                       \
                const int32_t sample = n / places, place = n % places;                             \
                const int32_t group = sample * p->groups + channel / p->group_outputs;             \
                const int32_t top = place / across.outputs * down.stride - down.padding;           \
                const int32_t left = place % across.outputs * across.stride - across.padding;      \
                int32_t sum = 0;                                                                   \
                for (int32_t i = 0; i < down.size * across.size; ++i) {                            \
                    const int32_t y = top + i / across.size * down.dilation;                       \
                    const int32_t x = left + i % across.size * across.dilation;                    \
                    if (y < 0 || y >= down.inputs || x < 0 || x >= across.inputs) continue;        \
                    int32_t from = group * p->group_inputs * plane + y * across.inputs + x;        \
                    for (int32_t w = i; w < columns; w += down.size * across.size, from += plane)  \
                        sum += TIMES(row[w], nuq_at(&p->levels, in[from]));                        \
                }                                                                                  \
                out[(sample * channels + channel) * places + place] =                              \
                    nuq_round(&p->rounding, channel, sum);                                         \
            }                                                                                      \
        }                                                                                          \
    }

/* C leaves the shift of a negative number undefined. Compilers make one instruction of this. */
static inline int32_t nuq_shift(int32_t x, uint32_t by) {
    return x < 0 ? -(int32_t)((uint32_t)-x << by) : (int32_t)((uint32_t)x << by);
}

static inline void nuq_sum(const uint8_t *const *in, const nuq_array *levels, int32_t inputs,
                           const nuq_rounding *r, uint8_t *out, int32_t size) {
    for (int32_t i = 0; i < size; ++i) {
        int32_t sum = 0;
        for (int32_t k = 0; k < inputs; ++k) sum += nuq_at(&levels[k], in[k][i]);
        out[i] = nuq_round(r, nuq_channel(r, i), sum);
    }
}

/* For each output along a dimension, `spans` has its first input, its end, and a factor. */
typedef struct {
    nuq_array spans;
    int32_t inputs, outputs;
} nuq_spans;

static inline void nuq_average_pool(const uint8_t *in, const nuq_array *levels, int32_t planes,
                                    const nuq_spans *down, const nuq_spans *across,
                                    const nuq_rounding *r, uint8_t *out) {
    for (int32_t i = 0; i < planes * down->outputs * across->outputs; ++i) {
        const int32_t line = i / across->outputs, plane = line / down->outputs;
        const int32_t v = 3 * (line % down->outputs), h = 3 * (i % across->outputs);
        int32_t sum = 0;
        for (int32_t y = nuq_at(&down->spans, v); y < nuq_at(&down->spans, v + 1); ++y)
            for (int32_t x = nuq_at(&across->spans, h); x < nuq_at(&across->spans, h + 1); ++x)
                sum += nuq_at(levels, in[(plane * down->inputs + y) * across->inputs + x]);
        sum *= nuq_at(&down->spans, v + 2) * nuq_at(&across->spans, h + 2);
        out[i] = nuq_round(r, nuq_channel(r, i), sum);
    }
}

static inline void nuq_max_pool(const uint8_t *in, int32_t planes, const nuq_window *down,
                                const nuq_window *across, uint8_t *out) {
    for (int32_t i = 0; i < planes * down->outputs * across->outputs; ++i) {
        const int32_t line = i / across->outputs, plane = line / down->outputs;
        const int32_t top = line % down->outputs * down->stride - down->padding;
        const int32_t left = i % across->outputs * across->stride - across->padding;
        uint8_t most = 0;
        for (int32_t k = 0; k < down->size * across->size; ++k) {
            const int32_t y = top + k / across->size * down->dilation;
            const int32_t x = left + k % across->size * across->dilation;
            if (y < 0 || y >= down->inputs || x < 0 || x >= across->inputs) continue;
            const uint8_t code = in[(plane * down->inputs + y) * across->inputs + x];
            if (code > most) most = code;
        }
        out[i] = most;
    }
}

/* Maps `runs` runs of `length` codes through a table. Those of the output are `stride` apart. */
static inline void nuq_lookup(const uint8_t *in, const uint8_t *table, int32_t runs,
                              int32_t length, int32_t stride, uint8_t *out) {
    for (int32_t run = 0; run < runs; ++run)
        for (int32_t i = 0; i < length; ++i) out[run * stride + i] = table[in[run * length + i]];
}

/* `layout` has the size of each of the output's dimensions, and its stride in the input. */
static inline void nuq_permute(const uint8_t *in, const nuq_array *layout, int32_t dims,
                               uint8_t *out, int32_t size) {
    for (int32_t i = 0; i < size; ++i) {
        int32_t from = 0;
        for (int32_t dim = dims - 1, rest = i; dim >= 0; rest /= nuq_at(layout, 2 * dim--))
            from += rest % nuq_at(layout, 2 * dim) * nuq_at(layout, 2 * dim + 1);
        out[i] = in[from];
    }
}

#endif
