#include "program.h"

#include "quantized/pack.h"

namespace stoker {

Program::Program(const std::string& instruction_set, int threads, int layers, int heads,
                 int kv_heads, int head_dim, bool kv_of_bytes)
    : kernels(kernels_for(instruction_set)),
      work(threads),
      kv(layers, kv_heads, head_dim, kv_of_bytes ? KvPool::kBytes : kernels.kv_format),
      heads_(heads) {}

Matrix& Program::pack(const Sources& sources, bool quantize, Role role,
                      const std::vector<float>& bias) {
  Matrix& matrix = matrices_.emplace_back();
  matrix.role = role;
  matrix.strips = role == Role::kGateAndUp ? divide_up(sources.parts[0].columns, kPanel)
                                           : divide_up(sources.columns(), kStrip);
  matrix.depth = round_up(sources.depth, kStrip);
  const size_t strips = matrix.strips, strip_floats = kStrip * sizeof(float);
  if (!bias.empty()) {
    matrix.bias = static_cast<float*>(weights_.take(strips * strip_floats));
    std::ranges::copy(bias, matrix.bias);
  }
  if (sources.of_floats() && !quantize) {
    matrix.scales = static_cast<float*>(weights_.take(strips * matrix.slabs() * strip_floats));
    matrix.lines = static_cast<Line*>(weights_.take(strips * matrix.depth * sizeof(Line)));
    work.pool.each(strips, [&](int strip) { kernels.pack_strip(sources, matrix, strip); });
  } else {
    const GgufType& type = gguf_type(sources.of_floats() ? "Q8_0" : sources.type);
    matrix.layout = &type.layout;
    matrix.blocks = static_cast<uint8_t*>(weights_.take(strips * matrix.strip_bytes()));
    work.pool.each(strips, [&](int strip) { pack_quantized_strip(sources, type, matrix, strip); });
  }
  return matrix;
}

void Program::embed(const Matrix& table, int first_token, int end_token, float scale, Rows& out) {
  operations_.push_back([=, this, &table, &out](const Step& step) {
    out.resize(step.rows());
    work.pool.each_row(step.rows(), [&](int row) {
      const int token = step.tokens[row];
      if (token >= first_token && token < end_token) {
        (table.layout ? unpack_quantized_column : kernels.unpack_column)(table, token - first_token,
                                                                         out[row]);
        for (int i = 0; i < out.width; i++) out[row][i] *= scale;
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

void Program::linear(Projection matrices, const Rows& in, Rows& out) {
  operations_.push_back([&, matrices](const Step&) { kernels.project(work, matrices, in, out); });
}

void Program::experts(Mixture mixture, const Rows& router_logits, const Rows& in, Rows& out) {
  operations_.push_back(
      [&, mixture](const Step&) { mix_experts(kernels, work, mixture, router_logits, in, out); });
}

void Program::attend(int layer, std::vector<float> q_norm, std::vector<float> k_norm, float eps,
                     float scale, int window, const Rows& rotary, Rows& qkv, Rows& out) {
  const AttentionLayer spec{&kv, layer, heads_, q_norm, k_norm, eps, scale, window};
  const auto kernel = kv.format == KvPool::kBytes ? kernels.attend_bytes : kernels.attend;
  operations_.push_back(
      [&, spec, kernel](const Step& step) { kernel(work, step, spec, rotary, qkv, out); });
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

// Calls move(lines, part, token, where its numbers start in the flat layout).
template <class Move>
void Program::each_token(const std::vector<int>& pages, Move move) {
  work.pool.each(pages.size() * kv.layers, [&](int task) {
    const size_t index = task / kv.layers, layer = task % kv.layers;
    for (const KvPool::Part part : {KvPool::kKeys, KvPool::kValues})
      for (int head = 0; head < kv.heads; head++)
        for (int token = 0; token < kPageSize; token++)
          move(kv.lines(layer, pages[index], head, part), part, token,
               (index * kPageSize + token) * values_per_token() +
                   ((layer * 2 + part) * kv.heads + head) * kv.head_dim);
  });
}

uint16_t* Program::save_pages(const std::vector<int>& pages) {
  uint16_t* to = saved_.reserve<uint16_t>(pages.size() * kPageSize * values_per_token());
  each_token(pages, [&](Line* lines, KvPool::Part part, int token, size_t flat) {
    kv.get(lines, part, token, to + flat);
  });
  return to;
}

void Program::load_pages(const std::vector<int>& pages, const uint16_t* from) {
  each_token(pages, [&](Line* lines, KvPool::Part part, int token, size_t flat) {
    kv.put(lines, part, token, from + flat);
  });
}

}  // namespace stoker
