/* The operators that have no weights. */

typedef struct {
    int32_t channels, rows, columns;
} nuq_shape;

/* The inputs' sum, or their product. `factors` is NULL, or has a row for each input. */
typedef struct {
    nuq_shape shape;
    const nuq_input *inputs;
    nuq_output output;
    const int16_t *factors;
    int32_t count, multiplies;
} nuq_combination;

/* The output may lie where an input does. */
NUQ_FUNCTION void nuq_combine(const nuq_combination *p, const uint8_t *const *in, uint8_t *out) {
    nuq_value values[NUQ_RUN];
    int32_t sums[NUQ_RUN];
    for (int32_t line = 0; line < p->shape.channels * p->shape.rows; ++line) {
        const int32_t channel = line / p->shape.rows, y = line % p->shape.rows;
        for (int32_t x = 0; x < p->shape.columns; x += NUQ_RUN) {
            const int32_t count = nuq_min(p->shape.columns - x, NUQ_RUN);
            for (int32_t k = 0; k < p->count; ++k) {
                const nuq_input *input = &p->inputs[k];
                const int32_t factor = p->factors ? p->factors[k * p->shape.channels + channel] : 1;
                nuq_load(input, in[k], nuq_at(&input->view, channel, y, x), input->view.column,
                         values, count);
                if (k == 0)
                    for (int32_t i = 0; i < count; ++i) sums[i] = factor * values[i];
                else if (p->multiplies)
                    for (int32_t i = 0; i < count; ++i) sums[i] *= values[i];
                else
                    for (int32_t i = 0; i < count; ++i) sums[i] += factor * values[i];
            }
            const uint32_t at = nuq_at(&p->output.view, channel, y, x);
            nuq_store(&p->output, out, at, channel, sums, count);
        }
    }
}

/* Each channel has a row of `table`, or with a step of 0 all share one. */
typedef struct {
    nuq_shape shape;
    nuq_view input, output;
    const uint8_t *table;
    int32_t table_step;
} nuq_mapping;

/* The output may lie where the input does. */
NUQ_FUNCTION void nuq_lookup(const nuq_mapping *p, const uint8_t *in, uint8_t *out) {
    const nuq_view input = p->input, output = p->output;
    const int32_t columns = p->shape.columns;
    for (int32_t line = 0; line < p->shape.channels * p->shape.rows; ++line) {
        const int32_t channel = line / p->shape.rows, y = line % p->shape.rows;
        const uint8_t *const table = p->table + channel * p->table_step;
        uint32_t from = nuq_at(&input, channel, y, 0), to = nuq_at(&output, channel, y, 0);
        if (input.bits == 8 && output.bits == 8) {
            for (int32_t x = columns; x > 0; --x, from += input.column, to += output.column)
                out[to >> 3] = table[in[from >> 3]];
        } else {
            for (int32_t x = columns; x > 0; --x, from += input.column, to += output.column)
                nuq_put(out, to, output.bits, table[nuq_get(in, from, input.bits)]);
        }
    }
}

/* For each output along a dimension, its spans have its first input, its end, and a factor.
 * `run` neighbouring outputs share a channel of the requantizer, which has `channels`. */
typedef struct {
    nuq_shape shape;
    nuq_input input;
    nuq_output output;
    const int32_t *down, *across;
    int32_t run, channels;
} nuq_average;

NUQ_FUNCTION void nuq_average_pool(const nuq_average *p, const uint8_t *in, uint8_t *out) {
    nuq_value values[NUQ_RUN];
    for (int32_t n = 0; n < p->shape.channels * p->shape.rows * p->shape.columns; ++n) {
        const int32_t line = n / p->shape.columns, column = n % p->shape.columns;
        const int32_t plane = line / p->shape.rows, row = line % p->shape.rows;
        const int32_t *const down = p->down + 3 * row, *const across = p->across + 3 * column;
        int32_t sum = 0;
        for (int32_t y = down[0]; y < down[1]; ++y) {
            for (int32_t x = across[0]; x < across[1]; x += NUQ_RUN) {
                const int32_t count = nuq_min(across[1] - x, NUQ_RUN);
                nuq_load(&p->input, in, nuq_at(&p->input.view, plane, y, x), p->input.view.column,
                         values, count);
                for (int32_t i = 0; i < count; ++i) sum += values[i];
            }
        }
        sum *= down[2] * across[2];
        nuq_store(&p->output, out, nuq_at(&p->output.view, plane, row, column),
                  n / p->run % p->channels, &sum, 1);
    }
}

typedef struct {
    nuq_view input, output;
    const nuq_window *down, *across;
    int32_t channels;
} nuq_maximum;

/* Levels are sorted, so the greatest code is that of the greatest value. */
NUQ_FUNCTION void nuq_max_pool(const nuq_maximum *p, const uint8_t *in, uint8_t *out) {
    const nuq_view input = p->input, output = p->output;
    for (int32_t place = 0; place < p->down->outputs * p->across->outputs; ++place) {
        const int32_t row = place / p->across->outputs, column = place % p->across->outputs;
        const uint32_t first = nuq_at(&output, 0, row, column);
        for (int32_t i = 0; i < p->channels; ++i)
            nuq_put(out, first + (uint32_t)i * output.channel, output.bits, 0);
        for (int32_t tap = 0; tap < p->down->size * p->across->size; ++tap) {
            const int32_t y = nuq_source(p->down, row, tap / p->across->size);
            const int32_t x = nuq_source(p->across, column, tap % p->across->size);
            if (y < 0 || x < 0) continue;
            uint32_t from = nuq_at(&input, 0, y, x), to = first;
            for (int32_t i = p->channels; i > 0; --i, from += input.channel, to += output.channel) {
                const uint32_t code = nuq_get(in, from, input.bits);
                if (code > nuq_get(out, to, output.bits)) nuq_put(out, to, output.bits, code);
            }
        }
    }
}

/* Along the channels. powers[d] is what a value counts that lies d below the greatest. */
typedef struct {
    nuq_shape shape;
    nuq_input input;
    nuq_output output;
    const uint16_t *powers;
    int32_t last, one;
} nuq_exponentials;

NUQ_FUNCTION void nuq_softmax(const nuq_exponentials *p, const uint8_t *in, uint8_t *out) {
    for (int32_t place = 0; place < p->shape.rows * p->shape.columns; ++place) {
        const int32_t y = place / p->shape.columns, x = place % p->shape.columns;
        int32_t most = INT32_MIN, total = 0;
        for (int32_t pass = 0; pass < 3; ++pass) {
            for (int32_t channel = 0; channel < p->shape.channels; ++channel) {
                nuq_value value;
                nuq_load(&p->input, in, nuq_at(&p->input.view, channel, y, x), 0, &value, 1);
                if (value > most) most = value;
                const int32_t power = p->powers[nuq_min(most - value, p->last)];
                if (pass == 1) total += power;
                if (pass < 2) continue;
                int32_t share = power * p->one / total;
                nuq_store(&p->output, out, nuq_at(&p->output.view, channel, y, x), 0, &share, 1);
            }
        }
    }
}

/* One dimension of a copy. Output i is input indices[i], or with NULL input i. */
typedef struct {
    int32_t size;
    uint32_t input_stride, output_stride;
    const int32_t *indices;
} nuq_dimension;

/* The innermost dimension comes first. An index of -1 gives the code `fill`. */
typedef struct {
    uint32_t input_bits, input_first, output_bits;
    const nuq_dimension *dimensions;
    int32_t rank, lines;
    uint32_t fill;
} nuq_selection;

NUQ_FUNCTION void nuq_copy(const nuq_selection *p, const uint8_t *in, uint8_t *out) {
    const nuq_dimension inner = p->dimensions[0];
    for (int32_t line = 0; line < p->lines; ++line) {
        uint32_t from = p->input_first, to = 0;
        int is_outside = 0;
        for (int32_t k = 1, rest = line; k < p->rank; rest /= p->dimensions[k++].size) {
            const nuq_dimension *own = &p->dimensions[k];
            const int32_t i = rest % own->size, index = own->indices ? own->indices[i] : i;
            from += (uint32_t)index * own->input_stride, to += (uint32_t)i * own->output_stride;
            is_outside |= index < 0;
        }
        for (int32_t i = 0; i < inner.size; ++i, to += inner.output_stride) {
            const int32_t index = is_outside ? -1 : inner.indices ? inner.indices[i] : i;
            const uint32_t at = from + (uint32_t)index * inner.input_stride;
            nuq_put(out, to, p->output_bits, index < 0 ? p->fill : nuq_get(in, at, p->input_bits));
        }
    }
}
