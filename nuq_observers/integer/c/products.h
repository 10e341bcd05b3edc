/* Convolutions and Linear layers. Each decodes a tile of its input into `scratch`, and then the
 * weights of one channel after another, so that a weight is decoded once for the whole tile. */

#if NUQ_SHIFTS
static inline int32_t nuq_times(int32_t weight, int32_t x) {
    uint32_t term = (uint32_t)(x < 0 ? -x : x), size = 0;
    for (int32_t rest = weight < 0 ? -weight : weight; rest; rest >>= 1, term <<= 1)
        if (rest & 1) size += term;
    return (weight < 0) != (x < 0) ? -(int32_t)size : (int32_t)size;
}
#else
static inline int32_t nuq_times(int32_t weight, int32_t x) { return weight * x; }
#endif

/* The sums of two channels at three places stay in registers. The rows of the weights
 * and of the inputs are `pitch` values apart, which is a multiple of 4. */
#if defined(__ARM_FEATURE_SIMD32) && defined(__GNUC__) && NUQ_VALUE_BITS == 16 && !NUQ_SHIFTS
#include <arm_acle.h>

/* Two neighbouring values, which one instruction multiplies by two others. */
typedef int32_t __attribute__((may_alias)) nuq_pair;
#define NUQ_BELOW(pair, bytes) (*(const nuq_pair *)(const void *)((const char *)(pair) + (bytes)))

static inline void nuq_multiply_three(const nuq_value *weights, const nuq_value *inputs,
                                      int32_t pitch, int32_t *sums) {
    const nuq_pair *w = (const void *)weights, *x = (const void *)inputs;
    const nuq_pair *const end = (const void *)(weights + pitch);
    size_t bytes = 2 * (size_t)pitch;
    int32_t a = 0, b = 0, c = 0, d = 0, e = 0, f = 0;
    do {
#pragma GCC unroll 2
        for (int i = 0; i < 2; ++i) { /* The empty statements keep the loads in this order. */
            int32_t second = NUQ_BELOW(w, bytes);
            __asm__("" : "+r"(w), "+r"(second));
            int32_t first = *w++, pair = NUQ_BELOW(x, 2 * bytes);
            c = __smlad(first, pair, c), f = __smlad(second, pair, f), pair = NUQ_BELOW(x, bytes);
            __asm__("" : "+r"(x), "+r"(pair), "+r"(c), "+r"(f));
            b = __smlad(first, pair, b), e = __smlad(second, pair, e), pair = *x++;
            a = __smlad(first, pair, a), d = __smlad(second, pair, d);
            __asm__("" : "+r"(w), "+r"(x), "+r"(bytes));
        }
    } while (w != end);
    sums[0] = a, sums[1] = b, sums[2] = c;
    sums[NUQ_RUN] = d, sums[NUQ_RUN + 1] = e, sums[NUQ_RUN + 2] = f;
}

static inline int32_t nuq_add_pair(int32_t sum, const nuq_value *weights, const nuq_value *x) {
    return __smlad(NUQ_BELOW(weights, 0), NUQ_BELOW(x, 0), sum);
}
#else
static inline void nuq_multiply_three(const nuq_value *weights, const nuq_value *x, int32_t pitch,
                                      int32_t *sums) {
    int32_t a = 0, b = 0, c = 0, d = 0, e = 0, f = 0;
    for (const nuq_value *const end = weights + pitch; weights != end; ++weights, ++x) {
        const int32_t first = weights[0], second = weights[pitch];
        a += nuq_times(first, x[0]), d += nuq_times(second, x[0]);
        b += nuq_times(first, x[pitch]), e += nuq_times(second, x[pitch]);
        c += nuq_times(first, x[2 * pitch]), f += nuq_times(second, x[2 * pitch]);
    }
    sums[0] = a, sums[1] = b, sums[2] = c;
    sums[NUQ_RUN] = d, sums[NUQ_RUN + 1] = e, sums[NUQ_RUN + 2] = f;
}

static inline int32_t nuq_add_pair(int32_t sum, const nuq_value *weights, const nuq_value *x) {
    return sum + nuq_times(weights[0], x[0]) + nuq_times(weights[1], x[1]);
}
#endif

NUQ_FUNCTION void nuq_multiply(const nuq_value *weights, const nuq_value *x, int32_t pitch,
                               int32_t places, int32_t *sums) {
    for (; places >= 3; places -= 3, sums += 3, x += 3 * pitch)
        nuq_multiply_three(weights, x, pitch, sums);
    for (; places > 0; --places, ++sums) {
        int32_t a = 0, d = 0;
        for (const nuq_value *w = weights; w != weights + pitch; w += 2, x += 2)
            a = nuq_add_pair(a, w, x), d = nuq_add_pair(d, w + pitch, x);
        sums[0] = a, sums[NUQ_RUN] = d;
    }
}

/* A channel's weights run over the kernel's rows, its columns, and the inputs of the group.
 * The output has its rows and columns as one run of places. `tile` counts places, or for a
 * depthwise convolution rows. */
typedef struct {
    nuq_input input;
    nuq_output output;
    const uint8_t *codes;
    nuq_input weights;
    const nuq_window *down, *across;
    int32_t groups, group_inputs, group_outputs, tile;
} nuq_product;

NUQ_FUNCTION void nuq_clear(nuq_value *values, int32_t count) {
    for (volatile nuq_value *value = values; count > 0; --count) *value++ = 0; /* Not memset. */
}

/* A group's outputs at `count` places, whose inputs follow two rows of room in `scratch`. */
NUQ_FUNCTION void nuq_tile(const nuq_product *p, uint8_t *out, nuq_value *scratch, int32_t group,
                           int32_t place, int32_t count) {
    const int32_t columns = p->down->size * p->across->size * p->group_inputs;
    const int32_t pitch = (columns + 3) & ~3, end = (group + 1) * p->group_outputs;
    nuq_value *const x = scratch + 2 * pitch;
    int32_t sums[2 * NUQ_RUN];
    /* Zeros stand in for the columns and the channel that fill the last block. */
    for (int32_t i = 0; i < count && pitch > columns; ++i)
        nuq_clear(x + i * pitch + columns, pitch - columns);
    for (int32_t channel = end - p->group_outputs; channel < end; channel += 2) {
        const int32_t channels = nuq_min(end - channel, 2);
        if (channels == 1) nuq_clear(scratch + pitch, pitch);
        for (int32_t i = 0; i < channels; ++i)
            nuq_load(&p->weights, p->codes, nuq_at(&p->weights.view, channel + i, 0, 0),
                     p->weights.view.bits, scratch + i * pitch, columns);
        nuq_multiply(scratch, x, pitch, count, sums);
        for (int32_t i = 0; i < channels; ++i)
            nuq_store(&p->output, out, nuq_at(&p->output.view, channel + i, 0, place), channel + i,
                      sums + i * NUQ_RUN, count);
    }
}

/* A kernel of 1 x 1 in one group, or a Linear. The output may lie where the input does. */
NUQ_FUNCTION void nuq_pointwise(const nuq_product *p, const uint8_t *in, uint8_t *out,
                                nuq_value *scratch) {
    const int32_t pitch = (p->group_inputs + 3) & ~3, places = p->across->outputs;
    for (int32_t place = 0; place < places; place += p->tile) {
        const int32_t count = nuq_min(places - place, p->tile);
        for (int32_t i = 0; i < count; ++i)
            nuq_load(&p->input, in, nuq_at(&p->input.view, 0, 0, place + i), p->input.view.channel,
                     scratch + (2 + i) * pitch, p->group_inputs);
        nuq_tile(p, out, scratch, 0, place, count);
    }
}

/* Two channels of 4-bit weights, where `pairs` has the two levels for each byte of codes. */
NUQ_FUNCTION void nuq_multiply_codes(const uint8_t *first, const uint8_t *second,
                                     const nuq_value *pairs, const nuq_value *x,
                                     const nuq_value *end, int32_t *sums) {
    int32_t a = 0, b = 0;
    do {
        a = nuq_add_pair(a, pairs + 2 * *first++, x), b = nuq_add_pair(b, pairs + 2 * *second++, x);
        x += 2;
        NUQ_HIDE(first); NUQ_HIDE(second); NUQ_HIDE(x);
        a = nuq_add_pair(a, pairs + 2 * *first++, x), b = nuq_add_pair(b, pairs + 2 * *second++, x);
        x += 2;
    } while (x != end);
    sums[0] = a, sums[1] = b;
}

/* The same at a single place, where a weight serves only once. Its codes have 4 bits and 16 levels,
 * and the inputs are a multiple of 4. */
NUQ_FUNCTION void nuq_vector(const nuq_product *p, const uint8_t *in, uint8_t *out,
                             nuq_value *scratch) {
    nuq_value *x = scratch;
    for (int32_t high = 0; high < 16; ++high)
        for (int32_t low = 0; low < 16; ++low)
            *x++ = p->weights.levels[low], *x++ = p->weights.levels[high];
    nuq_load(&p->input, in, p->input.view.first, p->input.view.channel, x, p->group_inputs);
    for (int32_t channel = 0; channel < p->group_outputs; channel += 2) {
        const int32_t channels = nuq_min(p->group_outputs - channel, 2), row = p->group_inputs / 2;
        const uint8_t *const codes = p->codes + channel * row;
        int32_t sums[2];
        nuq_multiply_codes(codes, codes + (channels - 1) * row, scratch, x, x + 2 * row, sums);
        for (int32_t i = 0; i < channels; ++i)
            nuq_store(&p->output, out, nuq_at(&p->output.view, channel + i, 0, 0), channel + i,
                      sums + i, 1);
    }
}

static inline void nuq_load_patch(const nuq_product *p, const uint8_t *in, int32_t group,
                                  int32_t place, nuq_value *values) {
    const int32_t row = place / p->across->outputs, column = place % p->across->outputs;
    const int32_t count = p->group_inputs;
    for (int32_t i = 0; i < p->down->size; ++i) {
        const int32_t y = nuq_source(p->down, row, i);
        for (int32_t j = 0; j < p->across->size; ++j, values += count) {
            const int32_t x = nuq_source(p->across, column, j);
            if (y < 0 || x < 0) nuq_clear(values, count);
            else
                nuq_load(&p->input, in, nuq_at(&p->input.view, group * count, y, x),
                         p->input.view.channel, values, count);
        }
    }
}

NUQ_FUNCTION void nuq_convolution(const nuq_product *p, const uint8_t *in, uint8_t *out,
                                  nuq_value *scratch) {
    const int32_t pitch = (p->down->size * p->across->size * p->group_inputs + 3) & ~3;
    const int32_t places = p->down->outputs * p->across->outputs;
    for (int32_t place = 0; place < places; place += p->tile) {
        const int32_t count = nuq_min(places - place, p->tile);
        for (int32_t group = 0; group < p->groups; ++group) {
            for (int32_t i = 0; i < count; ++i)
                nuq_load_patch(p, in, group, place + i, scratch + (2 + i) * pitch);
            nuq_tile(p, out, scratch, group, place, count);
        }
    }
}

/* Four places stay in registers. `taps` has a weight and an offset for each tap, and `starts` has
 * the offset of each place. */
NUQ_FUNCTION void nuq_multiply_taps(const nuq_value *taps, const nuq_value *end,
                                    const nuq_value *plane, const nuq_value *starts,
                                    int32_t places, int32_t *sums) {
    for (; places >= 4; places -= 4, starts += 4, sums += 4) {
        const nuq_value *w = plane + starts[0], *x = plane + starts[1];
        const nuq_value *y = plane + starts[2], *z = plane + starts[3], *tap = taps;
        int32_t a = 0, b = 0, c = 0, d = 0;
        NUQ_HIDE(w); NUQ_HIDE(x); NUQ_HIDE(y); NUQ_HIDE(z);
        while (tap != end) {
            const int32_t weight = *tap++;
            NUQ_HIDE(tap);
            const int32_t offset = *tap++;
            a += nuq_times(weight, w[offset]), b += nuq_times(weight, x[offset]);
            c += nuq_times(weight, y[offset]), d += nuq_times(weight, z[offset]);
        }
        sums[0] = a, sums[1] = b, sums[2] = c, sums[3] = d;
    }
    for (; places > 0; --places, ++starts) {
        int32_t sum = 0;
        for (const nuq_value *tap = taps; tap != end; tap += 2)
            sum += nuq_times(tap[0], plane[*starts + tap[1]]);
        *sums++ = sum;
    }
}

/* Each group has one input, whose rows are decoded with their padding. Weights of zero cost
 * nothing. If one tile has all rows, the output may lie where the input does. */
NUQ_FUNCTION void nuq_depthwise(const nuq_product *p, const uint8_t *in, uint8_t *out,
                                nuq_value *scratch) {
    const nuq_window *const down = p->down, *const across = p->across;
    const int32_t size = down->size * across->size, width = across->outputs;
    const int32_t pitch = (width - 1) * across->stride + (across->size - 1) * across->dilation + 1;
    const int32_t length = nuq_min(across->inputs, pitch - across->padding);
    nuq_value *const plane = scratch + 2 * size;
    const int32_t lines = nuq_min(nuq_max(NUQ_RUN / width, 1), p->tile); /* Of one run. */
    nuq_value starts[NUQ_RUN];
    int32_t sums[NUQ_RUN];
    for (int32_t i = 0; i < nuq_min(lines * width, NUQ_RUN); ++i)
        starts[i] = (nuq_value)(i / width * down->stride * pitch + i % width * across->stride);
    for (int32_t top = 0; top < down->outputs; top += p->tile) {
        const int32_t rows = nuq_min(down->outputs - top, p->tile);
        const int32_t height = (rows - 1) * down->stride + (down->size - 1) * down->dilation + 1;
        const int32_t above = top * down->stride - down->padding;
        nuq_clear(plane, height * pitch);
        for (int32_t channel = 0; channel < p->groups * p->group_outputs; ++channel) {
            for (int32_t y = above < 0 ? 0 : above; y < nuq_min(above + height, down->inputs); ++y)
                nuq_load(&p->input, in, nuq_at(&p->input.view, channel / p->group_outputs, y, 0),
                         p->input.view.column, plane + (y - above) * pitch + across->padding,
                         length);
            nuq_load(&p->weights, p->codes, nuq_at(&p->weights.view, channel, 0, 0),
                     p->weights.view.bits, scratch + size, size);
            nuq_value *end = scratch;
            for (int32_t i = 0; i < size; ++i) {
                const int32_t y = i / across->size * down->dilation;
                if ((end[0] = scratch[size + i]) == 0) continue;
                end[1] = (nuq_value)(y * pitch + i % across->size * across->dilation);
                end += 2;
            }
            for (int32_t y = 0; y < rows; y += lines) {
                for (int32_t x = 0; x < width; x += NUQ_RUN) {
                    const int32_t count = nuq_min(nuq_min(rows - y, lines) * (width - x), NUQ_RUN);
                    const nuq_value *corner = plane + y * down->stride * pitch + x * across->stride;
                    nuq_multiply_taps(scratch, end, corner, starts, count, sums);
                    const uint32_t at = nuq_at(&p->output.view, channel, 0, (top + y) * width + x);
                    nuq_store(&p->output, out, at, channel, sums, count);
                }
            }
        }
    }
}
