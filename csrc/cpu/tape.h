// The calls of a forward pass, to be run again on new inputs without Python, for fastfill/runtime/cpu_replay.py.
//
// Each input and each result of a step is a slot. An argument is known by its address as a place in a slot, so views
// take no step. Arguments that lie in no slot are weights, whose memory the user keeps alive.
#pragma once

#include <pybind11/stl.h>

#include <functional>
#include <map>
#include <vector>

#include "call.h"

namespace fastfill {

class Tape {
    using Capsules = std::vector<pybind11::capsule>;
    using Memory = std::shared_ptr<const Managed>;
    using Slots = std::vector<Memory>;

public:
    // The tape that notes this thread's kernel calls.
    static inline thread_local Tape* recording = nullptr;

    // Inputs must not overlap.
    explicit Tape(const Capsules& inputs) : inputs_(inputs.size()) {
        for (const auto& input : inputs) add_slot(managed(input));
    }

    std::size_t steps() const { return steps_.size(); }
    bool holds(std::uintptr_t address) const { return find(reinterpret_cast<char*>(address)).slot >= 0; }

    // A kernel that the tape of its thread, if there is one, takes note of.
    template <class... Args>
    static auto noted(Result (*kernel)(Args...)) {
        return [kernel](Args... args) {
            Result result = kernel(args...);
            if (recording) recording->add_kernel(kernel, std::tuple(args...), result.managed());
            return result;
        };
    }

    // Notes that function(capsules like `read`) returns capsules like `made`.
    void add_function(pybind11::function function, const Capsules& read, const Capsules& made) {
        std::vector<Form> forms;
        for (const auto& tensor : read) forms.push_back(form_of(managed(tensor)));
        std::vector<int> results;
        for (const auto& tensor : made) results.push_back(add_slot(managed(tensor)));
        steps_.push_back([function, forms, results](Slots& slots) {
            const pybind11::gil_scoped_acquire locked;
            pybind11::list arguments;
            for (const Form& form : forms) arguments.append(form.lend(slots));
            const auto tensors = function(arguments).cast<Capsules>();
            for (std::size_t i = 0; i < results.size(); ++i) slots[results[i]] = take(tensors.at(i));
        });
    }

    void finish(const pybind11::capsule& result) {
        result_ = form_of(managed(result));
        spent_.resize(steps_.size() + 1);
        for (std::size_t slot = 0; slot < last_use_.size(); ++slot) spent_[last_use_[slot]].push_back(slot);
    }

    pybind11::object run(const Capsules& inputs) const {
        expect(inputs.size() == inputs_ && !spent_.empty(), "the tape is unfinished, or has other inputs");
        Slots slots(last_use_.size());
        std::transform(inputs.begin(), inputs.end(), slots.begin(), take);
        {
            const pybind11::gil_scoped_release unlocked;
            for (std::size_t i = 0; i < steps_.size(); ++i) {
                steps_[i](slots);
                for (const std::size_t slot : spent_[i]) slots[slot].reset();
            }
        }
        return result_.lend(slots);
    }

private:
    struct Place {
        int slot = -1;
        i64 offset = 0;
    };

    // A tensor of any dtype and rank in a slot.
    struct Form {
        Place place;
        Managed header;
        std::vector<i64> shape, strides;

        pybind11::object lend(const Slots& slots) const {
            auto* loan = new std::pair<Form, Memory>(*this, slots[place.slot]);
            Managed& lent = loan->first.header;
            lent.data = loan->second->first() + place.offset, lent.byte_offset = 0, lent.owner = loan;
            lent.shape = loan->first.shape.data(), lent.strides = loan->first.strides.data();
            lent.deleter = [](Managed* self) { delete static_cast<std::pair<Form, Memory>*>(self->owner); };
            return capsule_of(&lent);
        }
    };

    static Managed& managed(const pybind11::capsule& tensor) {
        expect(PyCapsule_IsValid(tensor.ptr(), "dltensor"), "a tape takes unused DLPack capsules");
        auto* result = tensor.get_pointer<Managed>();
        expect(result->device == Managed::CPU && (result->strides || !result->ndim),
               "a tape takes strided CPU tensors");
        return *result;
    }

    static Memory own(Managed* tensor) {
        return {tensor, [](Managed* self) { self->deleter(self); }};
    }

    static Memory take(const pybind11::capsule& tensor) {
        Memory memory = own(&managed(tensor));
        PyCapsule_SetName(tensor.ptr(), "used_dltensor");
        return memory;
    }

    template <class Visit, class Argument>
    static void for_each_tensor(Argument& argument, Visit&& visit) {
        if constexpr (std::is_same_v<Argument, Tensor>) visit(argument);
    }

    template <class Visit, class... Args>
    static void for_each_tensor(std::tuple<Args...>& arguments, Visit&& visit) {
        std::apply([&](auto&... each) { (for_each_tensor(each, visit), ...); }, arguments);
    }

    template <class Kernel, class Arguments>
    void add_kernel(Kernel kernel, Arguments arguments, const Managed& made) {
        std::vector<Place> places;
        for_each_tensor(arguments, [&](Tensor& t) { places.push_back(use(t.data)); });
        steps_.push_back([kernel, arguments, places, result = add_slot(made)](Slots& slots) {
            Arguments filled = arguments;
            const Place* place = places.data();
            for_each_tensor(filled, [&](Tensor& t) {
                if (place->slot >= 0) t.data = slots[place->slot]->first() + place->offset;
                ++place;
            });
            slots[result] = own(std::apply(kernel, filled).release());
        });
    }

    // Whatever lay in the tensor's memory before has been freed.
    int add_slot(const Managed& tensor) {
        i64 span = 1;
        for (int d = 0; d < tensor.ndim; ++d)
            span = span && tensor.shape[d] ? span + (tensor.shape[d] - 1) * tensor.strides[d] : 0;
        char *const begin = tensor.first(), *const end = begin + span * tensor.bits / 8;
        for (auto old = live_.upper_bound(begin); old != live_.end() && old->second.begin < end;)
            old = live_.erase(old);
        if (span) live_[end] = {begin, int(last_use_.size())};
        last_use_.push_back(steps_.size());
        return int(last_use_.size()) - 1;
    }

    Place find(const char* address) const {
        const auto block = live_.upper_bound(address);
        if (block == live_.end() || address < block->second.begin) return {};
        return {block->second.slot, address - block->second.begin};
    }

    Place use(const char* address) {
        const Place place = find(address);
        if (place.slot >= 0) last_use_[place.slot] = steps_.size();
        return place;
    }

    Form form_of(const Managed& t) {
        const Place place = use(t.first());
        expect(place.slot >= 0, "the tensor is neither an input nor the result of a step");
        return {place, t, {t.shape, t.shape + t.ndim}, {t.strides, t.strides + t.ndim}};
    }

    struct Block {
        const char* begin;
        int slot;
    };

    std::size_t inputs_;
    std::map<const char*, Block> live_;  // by their ends
    std::vector<std::size_t> last_use_;  // of each slot
    std::vector<std::function<void(Slots&)>> steps_;
    std::vector<std::vector<std::size_t>> spent_;  // after each step
    Form result_;
};

}  // namespace fastfill
