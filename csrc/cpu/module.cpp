// fastfill._cpu: checks each call, then runs it on the best instruction set. fastfill/ops defines what they compute.
#include <pybind11/stl.h>

#include <atomic>

#include "../bodies/crop.h"
#include "call.h"
#include "tape.h"

namespace fastfill {
namespace {

// Those that this processor can run, best first.
std::vector<const Kernels*> instruction_sets() {
    std::vector<const Kernels*> sets;
#ifdef FASTFILL_AVX
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        sets.push_back(&avx512::kernels);
    if (has_avx2) sets.push_back(&avx2::kernels);
#endif
    sets.push_back(&baseline::kernels);
    return sets;
}

std::atomic<const Kernels*> active;

using Cache = std::shared_ptr<WeightCache>;  // shared, because a tape may outlive the weight

Result pointwise(Tensor x, EpilogueArguments tail) {
    Call call(*active);
    Result out(x.shape, Format::PIXELS);
    call.kernels.pointwise(call.pixels("x", x), out.view, call.epilogue(tail, x.shape));
    return out;
}

Result gate(Tensor x, bool elu) {
    Call call(*active);
    const auto [n, c, h, w] = x.shape;
    expect(c % 2 == 0, "x must have an even number of channels");
    Result out({n, c / 2, h, w}, Format::PIXELS);
    call.kernels.gate(call.pixels("x", x), elu, out.view);
    return out;
}

std::array<Result, 4> epilogue_grad(Tensor dy, Tensor y, EpilogueArguments tail, bool sums) {
    Call call(*active);
    const auto [n, c, h, w] = dy.shape;
    std::array<Result, 4> out{Result(dy.shape, Format::PIXELS)};
    if (sums) {
        out[1] = {{n, c, 1, 1}, Format::PIXELS}, out[2] = {{n, c, 1, 1}, Format::PIXELS};
        out[3] = {{n, 1, h, w}, Format::PIXELS};
    }
    call.kernels.epilogue_grad({call.pixels("dy", dy), call.pixels("y", y.shaped("y", dy.shape)), out[0].view,
                                out[1].view, out[2].view, out[3].view, call.epilogue(tail, dy.shape)});
    return out;
}

Result pixel_dot(Tensor a, Tensor b) {
    Call call(*active);
    Result out({a.shape[0], a.shape[1], 1, 1}, Format::PIXELS);
    call.kernels.pixel_dot(call.pixels("a", a), call.pixels("b", b.shaped("b", a.shape)), out.view);
    return out;
}

Result join(Tensor a, Tensor b) {
    const auto [n, c, h, w] = a.shape;
    Result out({n, c + b.shape[1], h, w}, Format::PIXELS);
    active.load()->join(Call::strided("a", a), Call::strided("b", b.shaped("b", {n, b.shape[1], h, w})), out.view);
    return out;
}

Result upfirdn(Tensor x, Tensor f, std::array<int, 2> up, std::array<int, 2> down, std::array<int, 4> pad, bool flip,
               float gain, bool planar, EpilogueArguments tail) {
    Call call(*active);
    const Filter filter = checked_filter(f, Managed::CPU, flip, gain);
    const Shape shape = upfirdn_shape(x.shape, filter, up, down, pad);
    Result out(shape, planar ? Format::PLANES : Format::PIXELS);
    const Upfirdn<float> problem{planar ? call.planes("x", x) : call.pixels("x", x),
                                 out.view,
                                 filter,
                                 up[0],
                                 up[1],
                                 down[0],
                                 down[1],
                                 pad[0],
                                 pad[2],
                                 call.epilogue(tail, shape)};
    (planar ? call.kernels.upfirdn_planes : call.kernels.upfirdn)(problem);
    return out;
}

Result demodulation_by(Tensor weight, Tensor styles, float weight_gain) {
    Call call(*active);
    const auto [n, c, h, w] = styles.shape;
    const Floats map = call.pixels("styles", styles.shaped("styles", {n, weight.shape[1], h, w}));
    Result squares({n, c, 1, 1}, Format::PIXELS), out({n, weight.shape[0], 1, 1}, Format::PIXELS);
    call.kernels.pixel_dot(map, map, squares.view);
    call.kernels.demodulation(call.contiguous("weight", weight), squares.view, weight_gain / std::sqrt(float(h * w)),
                              out.view);
    return out;
}

Result linear(Tensor x, Tensor weight, float weight_gain, Tensor bias, float bias_gain, float slope, float gain,
              float clamp) {
    Call call(*active);
    const i64 n = x.shape[2], inputs = x.shape[3], outputs = weight.shape[2];
    x.shaped("x", {1, 1, n, inputs}), weight.shaped("weight", {1, 1, outputs, inputs}),
        bias.shaped("bias", {1, 1, 1, outputs});
    Result out({1, 1, n, outputs}, Format::PLANES);
    if (n)
        call.kernels.linear(call.planes("x", x), call.planes("weight", weight), weight_gain, call.planes("bias", bias),
                            bias_gain, call.epilogue({{}, {}, {}, {}, {}, slope, gain, clamp}, {}), out.view);
    out.make_matrix();
    return out;
}

// `fine` and `coarse` must be the shapes of a plain convolution's input and output.
Geometry geometry(const Shape& fine, const Shape& coarse, i64 k, int stride, int dilation, int padding,
                  bool transposed) {
    expect(k > 0 && stride > 0 && dilation > 0 && padding >= 0, "k, stride and dilation must be positive");
    const i64 reach = std::min(k, LONGEST_SIDE) * dilation - dilation + 1;
    expect(std::max<i64>({k, reach, stride, padding}) < LONGEST_SIDE / 2, "a kernel may reach at most 2^27 pixels");
    for (int d : {2, 3}) {
        const i64 room = fine[d] + 2 * padding - reach;
        expect(fine[d] > 0 && room >= 0 && room / stride + 1 == coarse[d], "the sizes do not fit this convolution");
    }
    return {int(k), stride, dilation, padding, transposed};
}

Result convolve(Tensor x, Tensor weight, Cache cache, Tensor centre, float centre_gain, Tensor styles, bool transposed,
                int stride, int dilation, int padding, std::array<int, 2> size, float weight_gain,
                EpilogueArguments tail) {
    Call call(*active);
    const i64 k = weight.shape[2], filters = weight.shape[transposed], channels = x.shape[1];
    expect(cache && filters > 0, "weight needs a filter and a cache");
    expect(!centre || (k % 2 && !transposed), "a centre needs a plain convolution of an odd size");
    weight.shaped("weight", {transposed ? channels : filters, transposed ? filters : channels, k, k});
    Floats w = Call::strided("weight", weight);
    if (transposed) std::swap(w.n, w.c), std::swap(w.sn, w.sc);
    const Shape shape{x.shape[0], filters, size[0], size[1]};
    const Geometry g =
        geometry(transposed ? shape : x.shape, transposed ? x.shape : shape, k, stride, dilation, padding, transposed);
    Result out(shape, Format::PIXELS);
    call.kernels.convolve(
        {call.pixels("x", x), call.operand("styles", styles, x.shape), w, out.view, g, weight_gain,
         call.epilogue(tail, shape), cache.get(),
         centre ? Call::strided("centre", centre.shaped("centre", {filters, channels, 1, 1})) : Floats{}, centre_gain});
    return out;
}

Result upconvolve(Tensor x, Tensor weight, Cache cache, Tensor styles, float weight_gain, EpilogueArguments tail) {
    Call call(*active);
    const auto [n, c, h, w] = x.shape;
    const i64 filters = weight.shape[0], k = weight.shape[2];
    expect(cache && filters > 0 && k % 2, "weight needs a filter of an odd size, and a cache");
    const Shape shape{n, filters, 2 * h, 2 * w};
    const Geometry g = geometry({n, filters, 2 * h + k - 2, 2 * w + k - 2}, x.shape, k, 2, 1, 0, true);
    Result out(shape, Format::PIXELS);
    call.kernels.upconvolve({call.pixels("x", x), call.operand("styles", styles, x.shape),
                             Call::strided("weight", weight.shaped("weight", {filters, c, k, k})), out.view, g,
                             weight_gain, call.epilogue(tail, shape), cache.get()});
    return out;
}

// x, weight, its cache and gain, and the epilogue.
using Branch = std::tuple<Tensor, Tensor, Cache, float, EpilogueArguments>;

Result convolve_pair(Branch first, Branch second) {
    Call call(*active);
    const auto [n, c, h, w] = std::get<0>(first).shape;
    const i64 k = std::get<1>(first).shape[2];
    Result out({n, std::get<1>(first).shape[0] + std::get<1>(second).shape[0], h, w}, Format::PIXELS);
    Floats part = out.view;
    part.c = 0;
    const auto next = [&, n = n, h = h, w = w](const Branch& branch) {
        const auto& [x, weight, cache, gain, tail] = branch;
        const Shape shape{n, weight.shape[0], h, w};
        expect(cache && shape[1] > 0, "each weight needs a filter and a cache");
        x.shaped("x", {n, x.shape[1], h, w}), weight.shaped("weight", {shape[1], x.shape[1], k, k});
        part.data += part.c, part.c = int(shape[1]);
        return Convolution{call.pixels("x", x),
                           {},
                           Call::strided("weight", weight),
                           part,
                           geometry(x.shape, shape, k, 1, 1, int(k / 2), false),
                           gain,
                           call.epilogue(tail, shape),
                           cache.get()};
    };
    const Convolution a = next(first), b = next(second);
    call.kernels.convolve_pair(a, b);
    return out;
}

Result weight_grad(Tensor x, Tensor g, Tensor x_scale, Tensor g_scale, int k, int stride, int dilation, int padding,
                   float weight_gain) {
    Call call(*active);
    expect(x.shape[0] == g.shape[0], "x and g must have the same batch");
    Convolution p{call.pixels("x", x),
                  call.operand("x_scale", x_scale, x.shape),
                  {},
                  call.pixels("g", g),
                  geometry(x.shape, g.shape, k, stride, dilation, padding, false),
                  weight_gain,
                  {}};
    Result out({g.shape[1], x.shape[1], k, k}, Format::PLANES);
    p.weight = out.view, p.epilogue.scale = call.operand("g_scale", g_scale, g.shape);
    call.kernels.weight_grad(p);
    return out;
}

Result analyse(Tensor x, float interior) {
    Call call(*active);
    Result out({x.shape[0], 2 * x.shape[1], x.shape[2], x.shape[3] / 2 + 1}, Format::PIXELS);
    call.kernels.analyse(call.pixels("x", x), interior, out.view);
    return out;
}

Result synthesise(Tensor spectrum, int width, float interior) {
    Call call(*active);
    const auto [n, parts, h, columns] = spectrum.shape;
    expect(parts % 2 == 0 && width > 0 && columns == width / 2 + 1, "the spectrum does not fit this width");
    Result out({n, parts / 2, h, width}, Format::PIXELS);
    call.kernels.synthesise(call.pixels("spectrum", spectrum), interior, out.view);
    return out;
}

Result crop(Tensor x, Tensor boxes, int size) {
    Call call(*active);
    const Floats corners = checked_boxes(boxes, Managed::CPU, x.shape, size);
    Result out({x.shape[0], x.shape[1], size, size}, Format::PLANES);
    call.kernels.crop(call.planes("x", x), corners, out.view, false);
    return out;
}

Result crop_adjoint(Tensor g, Tensor boxes, int height, int width) {
    Call call(*active);
    const auto [n, c, size, other] = g.shape;
    expect(size == other, "patches must be square");
    const Floats corners = checked_boxes(boxes, Managed::CPU, {n, c, height, width}, size);
    Result out({n, c, height, width}, Format::PLANES);
    call.kernels.crop(out.view, corners, call.planes("g", g), true);
    return out;
}

Result prefill(Tensor image, Tensor hole, int levels) {
    const auto [n, c, h, w] = image.shape;
    expect(levels > 0 && levels < 28 && h % (1 << levels) == 0 && w % (1 << levels) == 0,
           "the sides must divide by 2^levels");
    Result out({n, 4, h, w}, Format::PIXELS);
    active.load()->prefill(Call::strided("image", image.shaped("image", {n, 3, h, w})),
                           Call::strided("hole", hole.shaped("hole", {n, 1, h, w}, true)), levels, out.view);
    return out;
}

Result composite(Tensor image, Tensor hole, Tensor detail, Tensor coarse, Tensor guess, int patch, int top, int left) {
    const auto [n, c, h, w] = image.shape;
    expect(patch == 1 || patch == 2, "patch must be 1 or 2");
    expect(inside(top, h) && inside(left, w), "the detail must start within the image");
    expect(!guess || (guess.shape[2] >= h && guess.shape[3] >= w), "the guess must cover the image");
    const auto optional = [](const char* name, const Tensor& t, const Shape& shape) {
        return t ? Call::strided(name, t.shaped(name, shape)) : Floats{};
    };
    const i64 rows = detail.shape[2], columns = detail.shape[3];
    Result out({n, 3, h, w}, Format::PIXELS);
    active.load()->composite({Call::strided("image", image.shaped("image", {n, 3, h, w})),
                              Call::strided("hole", hole.shaped("hole", {n, 1, h, w}, true)),
                              Call::strided("detail", detail.shaped("detail", {n, 3 * patch * patch, rows, columns})),
                              optional("coarse", coarse, {n, 3, rows * patch, columns * patch}),
                              optional("guess", guess, {n, 3, guess.shape[2], guess.shape[3]}), out.view, patch, top,
                              left});
    return out;
}

template <class T>
void pick(View<T> labels, Floats boxes, T* out, int size) {
    std::vector<i64> offsets(size);
    for (int n = 0; n < labels.n; ++n) {
        const CropAxis rows(*boxes.at(0, n, 1), *boxes.at(0, n, 3), labels.h, size);
        const CropAxis columns(*boxes.at(0, n, 0), *boxes.at(0, n, 2), labels.w, size);
        for (int x = 0; x < size; ++x) offsets[x] = columns.nearest(x) * labels.sw;
        for (int c = 0; c < labels.c; ++c)
            for (int y = 0; y < size; ++y) {
                const T* row = labels.at(n, rows.nearest(y), 0, c);
                for (const i64 offset : offsets) *out++ = row[offset];
            }
    }
}

Result nearest(Tensor boxes, Tensor labels, int size) {
    expect(bool(labels), "labels must be a tensor");
    const int code = labels.code, bits = labels.bits;
    labels.of("labels", Managed::CPU, code, bits);
    const Floats corners = checked_boxes(boxes, Managed::CPU, labels.shape, size);
    Result out({labels.shape[0], labels.shape[1], size, size}, Format::PLANES, code, bits);
    const auto as = [&](auto element) {
        using T = decltype(element);
        if (bits == 8 * sizeof(T)) pick(labels.view<T>(), corners, reinterpret_cast<T*>(out.view.data), size);
        return bits == 8 * sizeof(T);
    };
    expect(as(std::int8_t()) || as(std::int16_t()) || as(std::int32_t()) || as(i64()), "labels take 1 to 8 bytes each");
    return out;
}

}  // namespace
}  // namespace fastfill

PYBIND11_MODULE(_cpu, m) {
    namespace py = pybind11;
    using namespace fastfill;
    active = instruction_sets().front();
    m.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Kernels* set : instruction_sets()) names.push_back(set->name);
        return names;
    });
    m.def("active", [] { return active.load()->name; });
    m.def("select", [](const std::string& name) {
        for (const Kernels* set : instruction_sets())
            if (name == set->name) return void(active = set);
        throw py::value_error("this processor or build has no instruction set " + name);
    });
    m.def("packed_bytes", [] { return bytes_in_use(Lifetime::LONG); });
    py::class_<WeightCache, Cache>(m, "WeightCache").def(py::init<>());
    py::class_<Tape>(m, "Tape")
        .def(py::init<std::vector<py::capsule>>())
        .def("__enter__", [](Tape& tape) { Tape::recording = &tape; })
        .def("__exit__", [](Tape&, const py::args&) { Tape::recording = nullptr; })
        .def("steps", &Tape::steps)
        .def("holds", &Tape::holds)
        .def("add_function", &Tape::add_function)
        .def("finish", &Tape::finish)
        .def("run", &Tape::run);

    const py::call_guard<py::gil_scoped_release> unlocked;
    m.def("pointwise", Tape::noted(pointwise), unlocked);
    m.def("gate", Tape::noted(gate), unlocked);
    m.def("epilogue_grad", epilogue_grad, unlocked);
    m.def("pixel_dot", Tape::noted(pixel_dot), unlocked);
    m.def("join", Tape::noted(join), unlocked);
    m.def("upfirdn", Tape::noted(upfirdn), unlocked);
    m.def("demodulation_by", Tape::noted(demodulation_by), unlocked);
    m.def("linear", Tape::noted(linear), unlocked);
    m.def("convolve", Tape::noted(convolve), unlocked);
    m.def("convolve_pair", Tape::noted(convolve_pair), unlocked);
    m.def("upconvolve", Tape::noted(upconvolve), unlocked);
    m.def("weight_grad", Tape::noted(weight_grad), unlocked);
    m.def("analyse", Tape::noted(analyse), unlocked);
    m.def("synthesise", Tape::noted(synthesise), unlocked);
    m.def("crop", Tape::noted(crop), unlocked);
    m.def("crop_adjoint", Tape::noted(crop_adjoint), unlocked);
    m.def("prefill", Tape::noted(prefill), unlocked);
    m.def("composite", Tape::noted(composite), unlocked);
    m.def("nearest", Tape::noted(nearest), unlocked);
}
