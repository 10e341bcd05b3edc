// Runs seeded cases through the C interface, and prints a checksum of every result. Builds that
// Python cannot load, such as another processor's, are compared by this output.
#include <stdio.h>
#include <stdlib.h>

#include <vector>

#include "grid.h"

using namespace nuq;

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
  const auto gradient = draw<Stored>(size, 100, 1);
  print("mask", nuq_mask_gradient(&target, &grid, x.data(), gradient.data(), out.data()), out);

  const int bits = bits_for(count);
  std::vector<uint8_t> codes(size), packed((size * bits + 7) / 8);
  print("encode", nuq_encode(&target, &grid, x.data(), codes.data()), codes);
  print("pack", nuq_pack(&target, codes.data(), size, bits, packed.data()), packed);
  print("unpack", nuq_unpack(&target, packed.data(), size, bits, codes.data()), codes);
  print("dequantize", nuq_dequantize(&target, &grid, packed.data(), out.data()), out);

  std::vector<double> bins(2 * ((512 << 7) + 1)), weights(scale.size(), 0.5);
  int64_t left_out = 0;
  const nuq_histogram histogram = {bins.data(), 7, 0, weights.data(), nullptr, &left_out};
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

  const int64_t inputs = 1 + below(6);
  const auto input = draw<Stored>(inputs * row, 3, 1), bias = draw<Stored>(rows, 8, 0.25f);
  std::vector<Stored> product(inputs * rows);
  const nuq_product operands = {input.data(), bias.data(), product.data(), inputs};
  print("linear", nuq_linear(&target, &grid, packed.data(), &operands), product);
}

int main(int, char** arguments) {
  target.unit = atoi(arguments[1]);
  for (int i = 0; i < 120; ++i) {
    with_dtype(i % 4, [&](auto stored) { run_case<decltype(stored)>(i % 4); });
  }
}
