#include "program.h"

namespace stoker {

Program::Program(const std::string& instruction_set, int threads, int layers, int heads,
                 int kv_heads, int head_dim)
    : kernels(kernels_for(instruction_set)),
      work(threads),
      kv(layers, kv_heads, head_dim),
      heads_(heads) {}

Matrix& Program::pack(const Source& weight, const std::optional<Source>& up,
                      const std::vector<float>& bias) {
  Matrix& matrix = matrices_.emplace_back();
  matrix.gated = up.has_value();
  matrix.strips = divide_up(weight.columns, kStrip) * (up ? 2 : 1);
  matrix.depth = round_up(weight.depth, kStrip);
  const size_t strips = matrix.strips, strip_floats = kStrip * sizeof(float);
  matrix.scales = static_cast<float*>(weights_.take(strips * matrix.slabs() * strip_floats));
  matrix.lines = static_cast<Line*>(weights_.take(strips * matrix.depth * sizeof(Line)));
  if (!bias.empty()) {
    matrix.bias = static_cast<float*>(weights_.take(strips * strip_floats));
    std::ranges::copy(bias, matrix.bias);
  }
  kernels.pack(work.pool, weight, up ? &*up : nullptr, matrix);
  return matrix;
}

void Program::embed(const Matrix& table, int first_token, int end_token, Rows& out) {
  operations_.push_back([=, this, &table, &out](const Step& step) {
    out.resize(step.rows());
    work.pool.each_row(step.rows(), [&](int row) {
      const int token = step.tokens[row];
      if (token >= first_token && token < end_token) {
        kernels.unpack_column(table, token - first_token, out[row]);
      } else {
        std::fill_n(out[row], out.stride, 0.0f);
      }
    });
  });
}

void Program::rotary(std::vector<float> frequencies, Rows& out) {
  operations_.push_back([frequencies, &out](const Step& step) {
    out.resize(step.rows());
    for (int row = 0; row < step.rows(); row++)
      for (size_t i = 0; i < frequencies.size(); i++) {
        const float angle = step.positions[row] * frequencies[i];
        out[row][i] = std::cos(angle);
        out[row][frequencies.size() + i] = std::sin(angle);
      }
  });
}

void Program::add_norm(const Rows* addend, Rows& residual, std::vector<float> weight, float eps,
                       Rows& out) {
  operations_.push_back([=, this, &residual, &out](const Step&) {
    kernels.add_norm(work.pool, addend, residual, weight.data(), eps, out);
  });
}

void Program::linear(const Matrix& matrix, const Rows& in, Rows& out) {
  operations_.push_back([&](const Step&) { kernels.linear(work, matrix, in, out); });
}

void Program::attend(int layer, std::vector<float> q_norm, std::vector<float> k_norm, float eps,
                     const Rows& rotary, Rows& qkv, Rows& out) {
  operations_.push_back(
      [&, spec = AttentionLayer{&kv, layer, heads_, q_norm, k_norm, eps}](const Step& step) {
        kernels.attend(work, step, spec, rotary, qkv, out);
      });
}

void Program::keep_outputs(const Rows& in, Rows& out) {
  operations_.push_back([&](const Step& step) {
    out.resize(step.output_rows.size());
    for (int row = 0; row < out.count; row++)
      std::copy_n(in[step.output_rows[row]], in.stride, out[row]);
  });
}

void Program::call(std::function<void()> callback) {
  operations_.push_back([callback](const Step&) { callback(); });
}

void Program::run(Step::Ints tokens, Step::Ints positions, std::vector<const int32_t*> row_pages,
                  Step::Ints output_rows) {
  const Step step(tokens, positions, std::move(row_pages), output_rows, kv.heads, heads_ / kv.heads,
                  work.pool.size());
  for (const auto& operation : operations_) operation(step);
}

// Calls move(value in the pool, its index in the flat layout).
template <class Move>
void Program::each_value(const std::vector<int>& pages, Move move) {
  work.pool.each(pages.size() * kv.layers, [&](int task) {
    const size_t index = task / kv.layers, layer = task % kv.layers, width = kv.heads * kv.head_dim;
    for (int head = 0; head < kv.heads; head++) {
      Line *keys = kv.keys(layer, pages[index], head),
           *values = kv.values(layer, pages[index], head);
      for (int token = 0; token < kPageSize; token++) {
        const size_t flat = (index * kPageSize + token) * values_per_token() + layer * 2 * width +
                            head * kv.head_dim;
        for (int i = 0; i < kv.head_dim; i++) {
          move(kv.key(keys, token, i), flat + i);
          move(kv.value(values, token, i), flat + width + i);
        }
      }
    }
  });
}

uint16_t* Program::save_pages(const std::vector<int>& pages) {
  uint16_t* to = saved_.reserve<uint16_t>(pages.size() * kPageSize * values_per_token());
  each_value(pages, [to](uint16_t& value, size_t flat) { to[flat] = value; });
  return to;
}

void Program::load_pages(const std::vector<int>& pages, const uint16_t* from) {
  each_value(pages, [from](uint16_t& value, size_t flat) { value = from[flat]; });
}

}  // namespace stoker
