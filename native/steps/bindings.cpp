// Python bindings of Routine and of the step kernels.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <string_view>

#include "routine.h"

namespace nb = nanobind;

namespace glovebox {
namespace {

template <class T>
using Flat = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// A routine with the buffers of one run, which it keeps alive.
class Bound {
  public:
    Bound(const Routine& routine, nb::list buffers) : routine_(routine), stages_(routine.stages()) {
        std::vector<Buffer> found;
        views_.all.reserve(buffers.size());
        for (nb::handle buffer : buffers) {
            Py_buffer view;
            if (PyObject_GetBuffer(buffer.ptr(), &view, PyBUF_SIMPLE)) throw nb::python_error();
            views_.all.push_back(view);
            found.push_back({static_cast<char*>(view.buf), view.len, !view.readonly});
            starts_.push_back(found.back().data);
        }
        routine.check(found);
    }
    Bound(const Bound&) = delete;

    // `stop` is None, or a bytearray of one byte that is never resized.
    void run(Size first, Size last, nb::handle stop) const {
        require(last <= stages_);
        const char* flag = stop.is_none() ? nullptr : nb::cast<nb::bytearray>(stop).c_str();
        nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        routine_.run(starts_.data(), first, last, flag);
    }

  private:
    struct Views {
        std::vector<Py_buffer> all;
        ~Views() {
            for (Py_buffer& view : all) PyBuffer_Release(&view);
        }
    } views_;
    const Routine& routine_;
    Size stages_;
    std::vector<char*> starts_;
};

// (buffer, width, offset, stack, rows, columns), where the last three list (size, stride).
Operand read_operand(nb::handle fields, Routine::Draft& draft) {
    const auto walk = [&](int place) {
        std::vector<Axis> axes;
        const nb::object pairs = fields[place];
        for (nb::handle axis : pairs)
            axes.push_back({nb::cast<Size>(axis[0]), nb::cast<Size>(axis[1])});
        return draft.keep(std::move(axes));
    };
    return {nb::cast<int>(fields[0]), nb::cast<int>(fields[1]), nb::cast<Size>(fields[2]),
            walk(3), walk(4), walk(5)};
}

void add_step(Routine& routine, int kind, int width, nb::list reads, nb::list writes,
              nb::bytes code, nb::bytes results) {
    require(kind >= kMap && kind <= kObliviousScatterAdd && code.size() % sizeof(Code) == 0);
    auto draft = std::make_unique<Routine::Draft>();
    for (const nb::list& operands : {reads, writes})
        for (nb::handle operand : operands) draft->operands.push_back(read_operand(operand, *draft));
    const Code* first = static_cast<const Code*>(code.data());
    draft->code.assign(first, first + code.size() / sizeof(Code));
    draft->results.assign(results.c_str(), results.c_str() + results.size());
    routine.add(Kind(kind), width, reads.size(), std::move(draft));
}

int dtype_number(std::string_view name) {
    const auto found = std::find(std::begin(kDTypes), std::end(kDTypes), name);
    require(found != std::end(kDTypes));
    return found - kDTypes;
}

// The opcode for an op with these dtypes of its first operand and its result, or None.
nb::object find_opcode(const char* name, const char* operand, const char* result, bool guarded) {
    const std::string_view op = name;
    const int from = dtype_number(operand), width = from % 2 ? 4 : 8;
    Opcode found = op == "cast" ? kCasts[from][dtype_number(result)] : kNone;
    for (const Translation& row : kTranslations)
        if (op == row.op) found = from == 0 ? row.booleans : from < 3 ? row.integers : row.floats;
    if (found == kNone || (!guarded && numpy_is_faster(found, width))) return nb::none();
    return nb::int_(int(found));
}

}  // namespace

void bind_routines(nb::module_& module) {
    // A connection's thread may still hold routines when the process ends.
    nb::set_leak_warnings(false);
    nb::class_<Bound>(module, "Bound")
        .def(nb::init<const Routine&, nb::list>(), nb::keep_alive<1, 2>())
        .def("run", &Bound::run, nb::arg(), nb::arg(), nb::arg("stop") = nb::none());
    nb::class_<Routine>(module, "Routine")
        .def("add", add_step)
        .def("end_stage", &Routine::end_stage)
        .def_prop_ro("stages", &Routine::stages);
    module.def("opcode", find_opcode);
    module.attr("OPCODES") = int(kOpcodes);
    module.def("flush_denormals", [] { set_float_mode(float_mode() | kFlushDenormals); });
}

void bind_stepper(nb::module_& module, const Stepper& stepper) {
    module.def("routine", [&stepper](int threads) { return new Routine(stepper, threads); });
    module.attr("PANEL_BYTES") = stepper.panel_bytes;
    const auto exact = nb::arg().noconvert();
    module.def("normal", [&stepper](Flat<const std::uint64_t> words, Flat<double> out) {
        require(words.size() == out.size() && out.size() % 2 == 0);
        nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        stepper.normal(out.size() / 2, words.data(), out.data());
    }, exact, exact);
}

}  // namespace glovebox
