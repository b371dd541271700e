// The Python module: checks shapes, releases the GIL and calls a kernel.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <initializer_list>

#include "kernels.h"
#include "shares/passes.h"
#include "steps/step.h"

namespace nb = nanobind;
using namespace glovebox;

namespace glovebox {
void bind_passes(nb::module_& module, const Passes& passes);
void bind_routines(nb::module_& module);
void bind_stepper(nb::module_& module, const Stepper& stepper);
}

namespace {

template <class T, int Rank = 3>
using Stack = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;

template <class Array>
void require_shape(const Array& array, std::initializer_list<Size> shape) {
    size_t axis = 0;
    for (const Size size : shape)
        if (Size(array.shape(axis++)) != size) throw nb::value_error("the shapes do not match");
}

// The sizes of a stack of square matrices.
struct Squares {
    Size count, n;

    template <class Array>
    explicit Squares(const Array& a) : count(a.shape(0)), n(a.shape(1)) {
        if (!n) throw nb::value_error("the matrices are empty");
        require_shape(a, {count, n, n});
    }

    // The number of columns of a right-hand side, which its solution must have too.
    template <class Right, class Solution>
    Size columns(const Right& b, const Solution& x) const {
        const Size m = b.shape(2);
        require_shape(b, {count, n, m});
        require_shape(x, {count, n, m});
        return m;
    }

    // An empty array means that this output is not wanted.
    template <class T>
    T* optional(const Stack<T, 1>& values) const {
        if (!values.size()) return nullptr;
        require_shape(values, {count});
        return values.data();
    }
};

template <class T>
void bind(nb::module_& module, const Kernels<T>& kernels) {
    using In = Stack<const T>;
    using Out = Stack<T>;
    using Each = Stack<T, 1>;
    // A converted output would be a copy, and the result would be lost.
    const auto exact = nb::arg().noconvert();
    module.def("invert", [&kernels](In a, Out inverse, Each log) {
        const Squares size(a);
        require_shape(inverse, {size.count, size.n, size.n});
        const Determinants<T> determinants = {nullptr, size.optional(log), nullptr};
        nb::gil_scoped_release released;
        kernels.invert(size.count, size.n, a.data(), inverse.data(), determinants);
    }, exact, exact, exact);
    module.def("adjugate", [&kernels](In a, Out adjugate) {
        const Squares size(a);
        require_shape(adjugate, {size.count, size.n, size.n});
        nb::gil_scoped_release released;
        kernels.adjugate(size.count, size.n, a.data(), adjugate.data());
    }, exact, exact);
    module.def("solve", [&kernels](In a, In b, Out x, Each sign, Each log, Each value) {
        const Squares size(a);
        const Size m = size.columns(b, x);
        const Determinants<T> determinants = {
            size.optional(sign), size.optional(log), size.optional(value)};
        nb::gil_scoped_release released;
        kernels.solve(size.count, size.n, m, a.data(), b.data(), x.data(), determinants);
    }, exact, exact, exact, exact, exact, exact);
    module.def("cholesky", [&kernels](In a, Out lower) {
        const Squares size(a);
        require_shape(lower, {size.count, size.n, size.n});
        nb::gil_scoped_release released;
        kernels.cholesky(size.count, size.n, a.data(), lower.data());
    }, exact, exact);
    module.def("solve_triangular", [&kernels](In a, In b, Out x, bool lower) {
        const Squares size(a);
        const Size m = size.columns(b, x);
        nb::gil_scoped_release released;
        kernels.solve_triangular(size.count, size.n, m, lower, a.data(), b.data(), x.data());
    }, exact, exact, exact, exact);
}

}  // namespace

// `targets` has one submodule for each instruction set that this processor has, the best first.
NB_MODULE(_native, module) {
    bind_routines(module);
    nb::list targets;
    const auto offer = [&](const Target& target, const Stepper& stepper, const Passes& passes) {
        nb::module_ submodule = module.def_submodule(target.name);
        bind(submodule, target.float32);
        bind(submodule, target.float64);
        bind_stepper(submodule, stepper);
        bind_passes(submodule, passes);
        targets.append(submodule);
    };
#ifdef GLOVEBOX_X86
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
        offer(avx512, steppers::avx512, passes::avx512);
    if (has_avx2) offer(avx2, steppers::avx2, passes::avx2);
#endif
    offer(baseline, steppers::baseline, passes::baseline);
    module.attr("targets") = targets;
}
