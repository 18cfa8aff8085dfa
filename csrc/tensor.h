// Tensors as they cross from Python: DLPack capsules, checked before any pointer is used.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <stdexcept>
#include <string>

#include "bodies/view.h"

namespace fastfill {

// The layout of DLPack's DLManagedTensor.
struct Managed {
    enum : int { CPU = 1, CUDA = 2 };
    enum : int { FLOAT = 2, BFLOAT = 4 };

    void* data;
    std::int32_t device, device_index, ndim;
    std::uint8_t code, bits;
    std::uint16_t lanes;
    i64 *shape, *strides;
    std::uint64_t byte_offset;
    void* owner;
    void (*deleter)(Managed*);

    char* first() const { return static_cast<char*>(data) + byte_offset; }
};

using Shape = std::array<i64, 4>;

// Keeps sums of two sides, and a side times a small factor, within an int.
constexpr i64 LONGEST_SIDE = 1 << 28;

inline std::string text(const Shape& shape) {
    std::string result;
    for (i64 side : shape) result += (result.empty() ? "[" : ", ") + std::to_string(side);
    return result + "]";
}

inline void expect(bool holds, const char* rule) {
    if (!holds) throw std::invalid_argument(rule);
}

// A borrowed tensor of up to four dimensions, filled out with leading ones; or None.
struct Tensor {
    char* data = nullptr;
    int device = 0, device_index = 0, ndim = 0, code = 0, bits = 0;
    Shape shape{1, 1, 1, 1}, strides{};

    Tensor() = default;
    explicit Tensor(const Managed* source)
        : data(source->first()),
          device(source->device),
          device_index(source->device_index),
          ndim(source->ndim),
          code(source->code),
          bits(source->bits) {
        expect(ndim <= 4 && source->lanes == 1, "a tensor may have at most four dimensions");
        i64 dense = 1;
        for (int from = source->ndim - 1, to = 3; from >= 0; --from, --to) {
            shape[to] = source->shape[from];
            strides[to] = shape[to] == 1 ? 0 : source->strides ? source->strides[from] : dense;
            dense *= shape[to];
            expect(shape[to] <= LONGEST_SIDE && strides[to] >= 0, "a tensor's sides may be at most 2^28 long");
        }
    }

    explicit operator bool() const { return device != 0; }

    // The tensor must be there, on `device`, with this element type and with no empty dimension but the first.
    const Tensor& of(const char* name, int wanted_device, int wanted_code, int wanted_bits) const {
        if (device != wanted_device || code != wanted_code || bits != wanted_bits)
            throw pybind11::type_error(std::string(name) + " has the wrong dtype or device for this kernel");
        if (!shape[1] || !shape[2] || !shape[3])
            throw std::invalid_argument(std::string(name) + " is empty: " + text(shape));
        return *this;
    }

    // The tensor must have this shape or, if `broadcast`, 1 in some of its places.
    const Tensor& shaped(const char* name, const Shape& wanted, bool broadcast = false) const {
        for (int d = 0; device && d < 4; ++d)
            if (shape[d] != wanted[d] && !(broadcast && d != 1 && shape[d] == 1))
                throw std::invalid_argument(std::string(name) + " must be " + text(wanted) + ", got " + text(shape));
        return *this;
    }

    bool per_channel() const { return shape[2] == 1 && shape[3] == 1; }

    template <class T>
    View<T> view() const {
        if (!device) return {};
        return {reinterpret_cast<T*>(data),
                int(shape[0]),
                int(shape[1]),
                int(shape[2]),
                int(shape[3]),
                strides[0],
                strides[1],
                strides[2],
                strides[3]};
    }
};

}  // namespace fastfill

template <>
struct pybind11::detail::type_caster<fastfill::Tensor> {
    PYBIND11_TYPE_CASTER(fastfill::Tensor, const_name("capsule | None"));

    bool load(handle object, bool) {
        if (object.is_none()) return true;
        if (!PyCapsule_IsValid(object.ptr(), "dltensor")) return false;
        value = fastfill::Tensor(static_cast<fastfill::Managed*>(PyCapsule_GetPointer(object.ptr(), "dltensor")));
        return true;
    }
};
