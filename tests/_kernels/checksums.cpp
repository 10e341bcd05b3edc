// Runs seeded cases through the C interface, and prints a checksum of every result. Builds that
// Python cannot load, such as another processor's, are compared by this output.
#include <stdio.h>
#include <stdlib.h>

#include <algorithm>
#include <vector>

#include "step.h"

using namespace nuq;

// Only the CUDA library has it. In the others, nuq_linear must give the same sums.
#pragma weak nuq_linear_on_tensor_cores

static uint64_t state = 1;
static nuq_target target;

static int64_t below(int64_t limit) {
  state = state * 6364136223846793005u + 1442695040888963407u;
  return static_cast<int64_t>((state >> 33) % limit);
}

template <class T>
static T one_of(std::initializer_list<T> choices) {
  return choices.begin()[below(choices.size())];
}

template <class T>
static void print(const char* kernel, int status, const std::vector<T>& result) {
  uint64_t hash = 0;
  const auto* bytes = reinterpret_cast<const uint8_t*>(result.data());
  for (size_t i = 0; i < result.size() * sizeof(T); ++i) hash = (hash ^ bytes[i]) * 1099511628211u;
  printf("%s %d %llx\n", kernel, status, static_cast<unsigned long long>(hash));
}

// With few significant bits in every number, sums are exact in any order, and ties are common.
template <class Stored>
static std::vector<Stored> draw(int64_t count, int64_t reach, float step, bool hard = false) {
  std::vector<Stored> values(count);
  for (Stored& stored : values) {
    RealOf<Stored> value = static_cast<float>(below(2 * reach + 1) - reach) * step;
    if (hard && below(40) == 0) value = one_of<float>({NAN, INFINITY, -INFINITY, 0});
    narrow(value, stored);
  }
  return values;
}

// A step on the grid's own blocks, and one with a single scale.
template <class Stored>
static void run_steps(nuq_grid grid, const std::vector<Stored>& x) {
  using Real = RealOf<Stored>;
  const int64_t levels = grid.table_count * grid.level_count, runs = run_count(grid), width = 5;
  const std::vector<float> fitted(grid.levels, grid.levels + levels), zeros(levels + runs);
  const std::vector<Real> ones(runs, 1);
  const auto gradient = draw<Stored>(grid.size, 3, 1);
  std::vector<Stored> out(grid.size);
  std::vector<Real> scratch(2 * runs);
  std::vector<float> tables(2 * levels), sample(3 * (NUQ_SAMPLE_HEADER + width));
  std::vector<int64_t> counts(2);
  grid.levels = tables.data();
  nuq_step step = {NUQ_ABSMAX,    NUQ_BFLOAT16,   1,
                   2 * runs,      fitted.data(),  ones.data(),
                   nullptr,       nullptr,        zeros.data(),
                   tables.data(), scratch.data(), {sample.data(), counts.data(), 1, 3, width, 1}};
  print("step", nuq_step_forward(&target, &grid, &step, x.data(), out.data()), out);
  print("step", 0, sample), print("step", 0, counts);
  if (grid.table_count == 1) {
    nuq_grid whole = grid;
    whole.row = whole.size, whole.scale_count = 1, step.sample.of_groups = 0;
    print("step", nuq_step_forward(&target, &whole, &step, x.data(), out.data()), out);
    print("step", 0, sample);
  }

  std::fill_n(static_cast<Real*>(grid.scale), runs, 1);
  std::vector<double> sums(runs + TableParts(grid).count * grid.level_count);
  std::vector<float> of_gain(one_of({int64_t{1}, runs})), of_gaps(levels - grid.table_count);
  const nuq_backward job = {x.data(),
                            gradient.data(),
                            out.data(),
                            of_gain.data(),
                            of_gaps.data(),
                            sums.data(),
                            static_cast<int64_t>(of_gain.size()),
                            static_cast<int64_t>(sums.size()),
                            4};
  print("step_backward", nuq_step_backward(&target, &grid, &job), out);
  print("step_backward", 0, of_gain), print("step_backward", 0, of_gaps);
}

template <class Stored>
static void run_case(int64_t dtype) {
  using Real = RealOf<Stored>;
  const int64_t rows = one_of({1, 3, 40}), row = one_of({1, 7, 64, 200, 333, 1096});
  const int64_t size = rows * row, count = one_of({2, 3, 8, 11, 16, 17, 64, 100, 256});
  const int64_t run = lesser<int64_t>(row, one_of({3, 8, 24, 64, 5000})),
                tables = one_of({int64_t{1}, int64_t{1}, rows});
  const int64_t seed = below(1 << 30) << 20;
  std::vector<float> levels;
  for (int64_t i = 0, level = 0; i < tables * count; ++i) {
    level = i % count == 0 ? -count : level + 1 + below(3);
    levels.push_back(static_cast<float>(level));
  }
  nuq_grid grid = {size, row, run, 1, row, tables, count, dtype, levels.data(), nullptr, nullptr};
  grid.scale_count = run_count(grid);
  grid.seed = below(2) ? &seed : nullptr;
  std::vector<Real> scale(grid.scale_count), low(scale), high(scale);
  grid.scale = scale.data();
  const auto x = draw<Stored>(size, 120, static_cast<float>(1 << bits_for(count)) / 128, true);
  std::vector<Stored> out(size);

  print("range", nuq_run_range(&target, &grid, x.data(), low.data(), high.data()), low);
  print("scale", nuq_scale_from_range(&target, &grid, NUQ_BFLOAT16, 1, low.data(), high.data()),
        scale);
  print("scale_and_round", nuq_scale_and_round(&target, &grid, NUQ_FLOAT16, x.data(), out.data()),
        out);
  for (Real& number : scale) number = one_of({1.0f, -0.5f, 2.0f, 0.0f});
  print("fake_quantize", nuq_fake_quantize(&target, &grid, x.data(), out.data()), out);
  nuq_grid whole = grid;
  whole.row = whole.run = size, whole.scale_count = 1;
  print("fake_quantize", nuq_fake_quantize(&target, &whole, x.data(), out.data()), out);
  const auto gradient = draw<Stored>(size, 100, 1);
  print("mask", nuq_mask_gradient(&target, &grid, x.data(), gradient.data(), out.data()), out);

  const int bits = bits_for(count);
  std::vector<uint8_t> codes(size), packed((size * bits + 7) / 8);
  print("encode", nuq_encode(&target, &grid, x.data(), codes.data()), codes);
  print("pack", nuq_pack(&target, codes.data(), size, bits, packed.data()), packed);
  print("unpack", nuq_unpack(&target, packed.data(), size, bits, codes.data()), codes);
  std::vector<uint8_t> exceeded(1);
  std::vector<Real> own_scale(scale);
  nuq_grid own = grid;
  own.scale = own_scale.data();
  const nuq_packing packing = {row % 8 == 0 && run % 8 == 0 && below(2), NUQ_BFLOAT16, 100,
                               codes.data(), exceeded.data()};
  print("quantize", nuq_quantize(&target, &own, x.data(), &packing), codes);
  print("quantize", 0, own_scale), print("quantize", 0, exceeded);
  print("dequantize", nuq_dequantize(&target, &grid, packed.data(), out.data()), out);

  std::vector<double> bins(2 * ((512 << 7) + 1)), weights(scale.size(), 0.5);
  int64_t left_out = 0;
  std::vector<int64_t> tallies(2 * bins.size());
  const nuq_histogram histogram = {bins.data(), 7,         0,           weights.data(),
                                   nullptr,     &left_out, &weights[0], tallies.data()};
  print("accumulate", nuq_accumulate(&target, &grid, x.data(), &histogram), bins);
  printf("left_out %lld\n", static_cast<long long>(left_out));

  const nuq_block_float squares = {rows,         row,   lesser(rows, run), run,
                                   1 + below(9), dtype, nullptr,           grid.seed};
  print("block_float", nuq_round_block_float(&target, &squares, x.data(), out.data()), out);
  auto rotated = draw<Real>(lesser<int64_t>(size, 1500), 100, 1);
  const auto length = static_cast<int64_t>(rotated.size());
  const nuq_rotation rotation = {length, lesser<int64_t>(length, one_of({512, 700})), dtype,
                                 below(2), &seed};
  print("rotate", nuq_rotate(&target, &rotation, rotated.data(), rotated.data()), rotated);

  const int64_t inputs = below(4) ? 1 + below(6) : 7 + below(size < 9000 ? 50 : 2);
  const auto input = draw<Stored>(inputs * row, 3, 1), bias = draw<Stored>(rows, 8, 0.25f);
  std::vector<Stored> product(inputs * rows);
  const nuq_product operands = {input.data(), bias.data(), product.data(),
                                inputs,       NUQ_FLOAT32, nullptr};
  print("linear", nuq_linear(&target, &grid, packed.data(), &operands), product);
  if (size >= 9000) return;
  run_steps(grid, x);
  const auto columns = draw<BFloat16>(row, 100, 0x1p-7f);
  const nuq_basis basis = {rows,           row,    lesser<int64_t>(row & -row, 64), dtype, below(2),
                           columns.data(), nullptr};
  print("basis", nuq_change_basis(&target, &basis, gradient.data(), out.data()), out);
}

static std::vector<float> whole_levels(int64_t count) {
  std::vector<float> levels(count);
  for (int64_t i = 0; i < count; ++i) levels[i] = static_cast<float>(i - count / 2);
  return levels;
}

// With more outputs than the emulator's blocks take at once.
template <class Stored>
static void run_wide_product(int64_t dtype, int64_t inputs, int bits, int64_t run) {
  const int64_t outputs = 100, row = 192, size = outputs * row;
  const auto levels = whole_levels(1 << bits);
  auto scale = draw<Stored>(size / run, 2, 0.5f);
  const nuq_grid grid = {size,      row,   run,           size / run,   size,   1,
                         1 << bits, dtype, levels.data(), scale.data(), nullptr};
  std::vector<uint8_t> packed(size * bits / 8);
  for (uint8_t& byte : packed) byte = static_cast<uint8_t>(below(256));
  const auto x = draw<Stored>(inputs * row, 3, 1);
  std::vector<Stored> out(inputs * outputs);
  const nuq_product operands = {x.data(), nullptr, out.data(), inputs, dtype, nullptr};
  const auto linear = nuq_linear_on_tensor_cores ? nuq_linear_on_tensor_cores : nuq_linear;
  print("linear", linear(&target, &grid, packed.data(), &operands), out);
}

static void run_sweep(int64_t level_count) {
  const int64_t rows = 6, columns = 70, size = rows * columns;
  const auto levels = whole_levels(level_count), scale = draw<float>(size, 4, 0.25f);
  const auto coupling = draw<float>(2 * columns * columns, 8, 0x1p-7f);
  auto target_values = draw<float>(size, 100, level_count / 256.0f), change = target_values;
  std::vector<uint8_t> codes(size);
  const nuq_sweep job = {rows,
                         columns,
                         3,
                         1,
                         level_count,
                         target_values.data(),
                         change.data(),
                         scale.data(),
                         coupling.data(),
                         levels.data(),
                         codes.data()};
  print("sweep", nuq_sweep_columns(&target, &job), codes);
  print("sweep", 0, change);
}

// More tables than the emulator has blocks, and then channels that each span several runs.
static void run_steps_on_channels() {
  const int64_t rows = 8, row = 32, size = rows * row, count = 4;
  std::vector<float> levels, scale(rows), out(size), tables(2 * count), scratch(2 * rows);
  for (int64_t i = 0; i < rows * count; ++i) levels.push_back(static_cast<float>(i % count - 2));
  const auto x = draw<float>(size, 8, 0.25f);
  run_steps(
      {size, row, row, rows, row, rows, count, NUQ_FLOAT32, levels.data(), scale.data(), nullptr},
      x);
  const nuq_grid grid = {size,        row,           row,          2,      size, 1, count,
                         NUQ_FLOAT32, tables.data(), scale.data(), nullptr};
  nuq_step step = {};
  step.rule = NUQ_ABSMAX, step.fitted_levels = levels.data(), step.tables = tables.data();
  step.scratch = scratch.data(), step.scratch_size = 2 * rows;
  print("step", nuq_step_forward(&target, &grid, &step, x.data(), out.data()), out);
}

int main(int, char** arguments) {
  target.unit = atoi(arguments[1]);
  setvbuf(stdout, nullptr, _IOLBF, 0);  // A reader may stop at the first difference.
  run_sweep(8), run_sweep(100);
  run_wide_product<Half>(NUQ_FLOAT16, 3, 3, 32);
  run_wide_product<BFloat16>(NUQ_BFLOAT16, 20, 4, 64);
  run_steps_on_channels();
  for (int i = 0; i < 120; ++i) {
    with_dtype(i % 4, [&](auto stored) { run_case<decltype(stored)>(i % 4); });
  }
}
