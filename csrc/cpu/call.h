// One call of a kernel: its arguments in the memory format that it needs, and its results as new tensors.
#pragma once

#include <vector>

#include "../checks.h"
#include "kernels.h"

namespace fastfill {

enum class Format { PIXELS, PLANES };  // channels-last, and contiguous

template <class T>
View<T> dense(T* data, const Shape& s, Format format) {
    const Shape strides = format == Format::PIXELS ? Shape{s[1] * s[2] * s[3], 1, s[1] * s[3], s[1]}
                                                   : Shape{s[1] * s[2] * s[3], s[2] * s[3], s[3], 1};
    return {data, int(s[0]), int(s[1]), int(s[2]), int(s[3]), strides[0], strides[1], strides[2], strides[3]};
}

inline Buffer allocate(const Shape& shape, int element_bytes = sizeof(float)) {
    double bytes = element_bytes;
    for (const i64 side : shape) {
        expect(side >= 0 && side <= LONGEST_SIDE, "a result's sides must be from 0 to 2^28 long");
        bytes *= double(side);
    }
    if (bytes > 1e14) throw std::bad_alloc();
    return allocate(std::size_t(bytes + 3) / sizeof(float));
}

// Hands a tensor over to Python.
inline pybind11::object capsule_of(Managed* tensor) {
    if (!tensor) return pybind11::none();
    return pybind11::reinterpret_steal<pybind11::object>(PyCapsule_New(tensor, "dltensor", [](PyObject* capsule) {
        if (!PyCapsule_IsValid(capsule, "dltensor")) return;  // whoever takes the tensor renames the capsule
        auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, "dltensor"));
        managed->deleter(managed);
    }));
}

// A new tensor, which Python takes over as a capsule.
class Result {
public:
    Result() = default;
    Result(const Shape& shape, Format format, std::uint8_t code = Managed::FLOAT, std::uint8_t bits = 32)
        : owner_(new Owner{{}, shape, {}, allocate(shape, bits / 8)}) {
        view = dense(owner_->memory.get(), shape, format);
        owner_->strides = {view.sn, view.sc, view.sh, view.sw};
        owner_->managed = {view.data,
                           Managed::CPU,
                           0,
                           4,
                           code,
                           bits,
                           1,
                           owner_->shape.data(),
                           owner_->strides.data(),
                           0,
                           owner_.get(),
                           [](Managed* self) { delete static_cast<Owner*>(self->owner); }};
    }

    // Keeps only the last two dimensions.
    void make_matrix() { owner_->managed.ndim = 2, owner_->managed.shape += 2, owner_->managed.strides += 2; }

    const Managed& managed() const { return owner_->managed; }
    Managed* release() { return owner_ ? &owner_.release()->managed : nullptr; }

    Floats view;

private:
    struct Owner {
        Managed managed;
        Shape shape, strides;
        Buffer memory;
    };
    std::unique_ptr<Owner> owner_;
};

class Call {
public:
    explicit Call(const Kernels& table) : kernels(table) {}

    static Floats strided(const char* name, const Tensor& t) {
        return t.of(name, Managed::CPU, Managed::FLOAT, 32).view<float>();
    }

    // With adjacent channels, which takes a copy if they are not.
    Floats pixels(const char* name, const Tensor& t) {
        const Floats view = strided(name, t);
        return view.sc == 1 || view.c == 1 ? view : copied(t, Format::PIXELS);
    }

    // With dense rows.
    Floats planes(const char* name, const Tensor& t) {
        const Floats view = strided(name, t);
        return view.sw == 1 || view.w == 1 ? view : copied(t, Format::PLANES);
    }

    Floats contiguous(const char* name, const Tensor& t) {
        const Floats v = strided(name, t), d = dense(v.data, t.shape, Format::PLANES);
        const bool is = (v.n == 1 || v.sn == d.sn) && (v.c == 1 || v.sc == d.sc) && (v.h == 1 || v.sh == d.sh) &&
                        (v.w == 1 || v.sw == 1);
        return is ? v : copied(t, Format::PLANES);
    }

    // None, or a tensor that broadcasts to `shape`.
    Floats operand(const char* name, const Tensor& t, const Shape& shape) {
        return t ? pixels(name, t.shaped(name, shape, true)) : Floats{};
    }

    Epilogue<float> epilogue(const EpilogueArguments& arguments, const Shape& shape) {
        const auto view = [this](const char* name, const Tensor& t) { return pixels(name, t); };
        return checked_epilogue<float>(arguments, shape, view, view);
    }

    const Kernels& kernels;

private:
    Floats copied(const Tensor& t, Format format) {
        Floats view = dense(copies_.emplace_back(allocate(t.shape)).get(), t.shape, format);
        kernels.copy(t.view<float>(), view);
        view.sn *= view.n > 1, view.sh *= view.h > 1, view.sw *= view.w > 1;
        return view;
    }

    std::vector<Buffer> copies_;
};

}  // namespace fastfill

template <>
struct pybind11::detail::type_caster<fastfill::Result> {
    static constexpr auto name = const_name("capsule");
    static handle cast(fastfill::Result&& result, return_value_policy, handle) {
        return fastfill::capsule_of(result.release()).release();
    }
};
