// The Python bindings. _native.pyi describes them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "program.h"
#include "quantized/gguf_types.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace stoker {
namespace {

using Ints = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Table = nb::ndarray<const int32_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Weight = nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu>;
using Kv = nb::ndarray<const int16_t, nb::c_contig, nb::device::cpu>;
using Logits = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;
using DrawFields = std::tuple<double, int64_t, double, double, uint64_t, uint32_t>;
using ScoreFields = std::tuple<float, std::vector<int>, std::vector<float>>;

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

Step::Ints span_of(const Ints& array) { return {array.data(), array.size()}; }

Matrix& pack(Program& program, const std::string& type, std::vector<Weight> parts, bool quantize,
             Role role, std::vector<float> bias) {
  Sources sources{type, 0, {}};
  require(role == Role::kGateAndUp ? parts.size() == 2 : !parts.empty(), "the parts suit the role");
  const size_t bytes = parts[0].shape(1);
  sources.depth = type == "F32"    ? bytes / 4
                  : type == "BF16" ? bytes / 2
                                   : bytes / gguf_type(type).bytes * gguf_type(type).depth;
  for (const Weight& part : parts) {
    require(part.stride(1) == 1 && part.shape(1) == bytes, "rows are contiguous and equally long");
    sources.parts.push_back({part.data(), int(part.shape(0)), part.stride(0)});
  }
  nb::gil_scoped_release released;
  return program.pack(sources, quantize, role, bias);
}

void experts(Program& program, std::vector<std::pair<Projection, Projection>> matrices, int width,
             int top_k, bool normalize, const Rows& router_logits, const Rows& in, Rows& out) {
  require(top_k > 0 && size_t(top_k) <= matrices.size(), "there are top_k experts to choose");
  Mixture mixture{{}, width, top_k, normalize};
  for (const auto& [gate_up, down] : matrices) mixture.experts.push_back({gate_up, down});
  program.experts(mixture, router_logits, in, out);
}

void run(Program& program, Ints tokens, Ints positions, Ints slots, Table table, Ints output_rows) {
  std::vector<const int32_t*> row_pages;
  for (size_t row = 0; row < tokens.size(); row++) {
    const size_t slot = slots(row), page = positions(row) / kPageSize;
    require(slot < table.shape(0) && page < table.shape(1), "a token lies outside the page table");
    require(table(slot, page) < program.kv.pages(), "a page lies outside the pool");
    row_pages.push_back(&table(slot, 0));
  }
  nb::gil_scoped_release released;
  program.run(span_of(tokens), span_of(positions), std::move(row_pages), span_of(output_rows));
}

void require_in_pool(const Program& program, const std::vector<int>& pages) {
  for (int page : pages)
    require(page >= 0 && page < program.kv.pages(), "a page lies outside the pool");
}

nb::ndarray<nb::numpy, int16_t> save_pages(Program& program, const std::vector<int>& pages) {
  require_in_pool(program, pages);
  uint16_t* data;
  {
    nb::gil_scoped_release released;
    data = program.save_pages(pages);
  }
  const KvPool& kv = program.kv;
  return {data,
          {pages.size() * kPageSize, size_t(kv.layers), 2, size_t(kv.heads), size_t(kv.head_dim)}};
}

void load_pages(Program& program, const std::vector<int>& pages, Kv kv) {
  require_in_pool(program, pages);
  require(kv.size() == pages.size() * kPageSize * program.values_per_token(),
          "KV fills whole pages");
  nb::gil_scoped_release released;
  program.load_pages(pages, reinterpret_cast<const uint16_t*>(kv.data()));
}

// Calls `kernel(row's logits, row)` for every row, on the pool's threads.
template <class Result, class Kernel>
std::vector<Result> each_row(Program& program, const Logits& logits, size_t rows, Kernel kernel) {
  require(logits.shape(0) == rows && (!rows || logits.stride(1) == 1), "one contiguous row each");
  std::vector<Result> results(rows);
  nb::gil_scoped_release released;
  program.work.pool.each(rows, [&](int row) { results[row] = kernel(&logits(row, 0), row); });
  return results;
}

std::vector<int> draw(Program& program, Logits logits, std::vector<DrawFields> draws) {
  return each_row<int>(program, logits, draws.size(), [&](const float* values, int row) {
    const auto [temperature, top_k, top_p, min_p, key, position] = draws[row];
    return program.kernels.draw(values, logits.shape(1),
                                {temperature, top_k, top_p, min_p, key, position});
  });
}

std::vector<ScoreFields> score(Program& program, Logits logits, std::vector<int> tokens,
                               std::vector<int> top) {
  return each_row<ScoreFields>(program, logits, tokens.size(), [&](const float* values, int row) {
    const Score score = program.kernels.score(values, logits.shape(1), tokens[row], top[row]);
    return ScoreFields{score.logprob, score.top_tokens, score.top_logprobs};
  });
}

}  // namespace

NB_MODULE(_native, module) {
  constexpr auto owned = nb::rv_policy::reference;  // by the program
  nb::set_leak_warnings(false);                     // a server exits with its model loaded
  module.attr("PAGE_SIZE") = kPageSize;
  module.def("instruction_sets", instruction_sets);

  nb::enum_<Gate>(module, "Gate").value("silu", Gate::kSilu).value("gelu_tanh", Gate::kGeluTanh);
  nb::enum_<Role>(module, "Role")
      .value("plain", Role::kPlain)
      .value("gate_and_up", Role::kGateAndUp)
      .value("gate", Role::kGate)
      .value("up", Role::kUp);
  nb::class_<Matrix>(module, "Matrix")
      .def_rw("lead", &Matrix::lead)
      .def_rw("first_column", &Matrix::first_column)
      .def_rw("gate", &Matrix::gate);
  nb::class_<Rows>(module, "Rows")
      .def("resize", &Rows::resize)
      .def(
          "padded",
          [](Rows& rows) {
            return nb::ndarray<nb::numpy, float>(rows[0],
                                                 {size_t(rows.count), size_t(rows.stride)});
          },
          owned);
  nb::class_<Program>(module, "Program")
      .def(nb::init<const std::string&, int, int, int, int, int, bool>())
      .def_prop_ro("kv_head_bytes",
                   [](Program& self) { return self.kv.part_lines * sizeof(Line) / kPageSize; })
      .def("allocate_pool", [](Program& self, int pages) { self.kv.allocate(pages); })
      .def("copy_page", [](Program& self, int from, int to) { self.kv.copy_page(from, to); })
      .def("save_pages", save_pages, owned)
      .def("load_pages", load_pages)
      .def("pack", pack, owned)
      .def("rows", &Program::rows, owned)
      .def("embed", &Program::embed)
      .def("rotary", &Program::rotary)
      .def("add_norm", &Program::add_norm, "addend"_a.none(), "residual"_a, "weight"_a, "eps"_a,
           "out"_a)
      .def("linear", &Program::linear)
      .def("experts", experts)
      .def("attend", &Program::attend)
      .def("keep_outputs", &Program::keep_outputs)
      .def("call", &Program::call)
      .def("run", run)
      .def("draw", draw)
      .def("score", score);
}

}  // namespace stoker
