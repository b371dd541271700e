// The Python module: checks shapes, releases the GIL and calls a kernel.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <initializer_list>

#include "batches.h"
#include "guarded/kernels.h"
#include "kernels.h"
#include "oblivious/oblivious.h"
#include "shares/passes.h"
#include "steps/step.h"
#include "trees/trees.h"

namespace nb = nanobind;
using namespace glovebox;

namespace glovebox {
void bind_oblivious(nb::module_& module, const Networks&, const Arithmetic&, const Stepper&);
void bind_passes(nb::module_& module, const Passes& passes);
void bind_routines(nb::module_& module);
void bind_stepper(nb::module_& module, const Stepper& stepper);
void bind_trees(nb::module_& module, const TreeKernels& kernels);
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

    template <class Work>
    void run(int threads, Work work) const {
        nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        in_parts(count, n, threads, work);
    }
};

// Where item `index` of a stack starts. An empty array, as for an unwanted output, gives null.
template <class Array>
typename Array::Scalar* at(const Array& stack, Size index) {
    return stack.size() ? stack.data() + index * (stack.size() / stack.shape(0)) : nullptr;
}

template <class T>
void bind(nb::module_& module, const Kernels<T>& kernels) {
    using In = Stack<const T>;
    using Out = Stack<T>;
    using Each = Stack<T, 1>;
    // A converted output would be a copy, and the result would be lost.
    const auto exact = nb::arg().noconvert();
    const auto threads = nb::arg("threads") = 1;
    module.def("invert", [&kernels](In a, Out inverse, Each log, int threads) {
        const Squares size(a);
        require_shape(inverse, {size.count, size.n, size.n});
        if (log.size()) require_shape(log, {size.count});
        size.run(threads, [&](Size i, Size count, Team team) {
            kernels.invert(count, size.n, at(a, i), at(inverse, i), {nullptr, at(log, i), nullptr}, team);
        });
    }, exact, exact, exact, threads);
    module.def("adjugate", [&kernels](In a, Out adjugate, int threads) {
        const Squares size(a);
        require_shape(adjugate, {size.count, size.n, size.n});
        size.run(threads, [&](Size i, Size count, Team team) {
            kernels.adjugate(count, size.n, at(a, i), at(adjugate, i), team);
        });
    }, exact, exact, threads);
    module.def("solve", [&kernels](In a, In b, Out x, Each sign, Each log, Each value, int threads) {
        const Squares size(a);
        const Size m = size.columns(b, x);
        for (const Each* form : {&sign, &log, &value})
            if (form->size()) require_shape(*form, {size.count});
        size.run(threads, [&](Size i, Size count, Team team) {
            const Determinants<T> determinants = {at(sign, i), at(log, i), at(value, i)};
            kernels.solve(count, size.n, m, at(a, i), at(b, i), at(x, i), determinants, team);
        });
    }, exact, exact, exact, exact, exact, exact, threads);
    module.def("cholesky", [&kernels](In a, Out lower, int threads) {
        const Squares size(a);
        require_shape(lower, {size.count, size.n, size.n});
        size.run(threads, [&](Size i, Size count, Team team) {
            kernels.cholesky(count, size.n, at(a, i), at(lower, i), team);
        });
    }, exact, exact, threads);
    module.def("solve_triangular", [&kernels](In a, In b, Out x, bool lower, int threads) {
        const Squares size(a);
        const Size m = size.columns(b, x);
        size.run(threads, [&](Size i, Size count, Team team) {
            kernels.solve_triangular(count, size.n, m, lower, at(a, i), at(b, i), at(x, i), team);
        });
    }, exact, exact, exact, exact, threads);
}

void bind(nb::module_ module, const Target& target) {
    bind(module, target.float32);
    bind(module, target.float64);
}

}  // namespace

// `targets` has one submodule for each instruction set that this processor has, the best first.
NB_MODULE(_native, module) {
    bind_routines(module);
    nb::list targets;
    const auto offer = [&](const Target& target, const Target& guarded, const Stepper& stepper,
                           const Passes& passes, const Networks& networks, const Arithmetic& arithmetic,
                           const TreeKernels& trees) {
        nb::module_ submodule = module.def_submodule(target.name);
        bind(submodule, target);
        bind(submodule.def_submodule("guarded"), guarded);
        bind_stepper(submodule, stepper);
        bind_passes(submodule, passes);
        bind_oblivious(submodule, networks, arithmetic, stepper);
        bind_trees(submodule, trees);
        targets.append(submodule);
    };
#ifdef GLOVEBOX_X86
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
        offer(avx512, guarded_targets::avx512, steppers::avx512, passes::avx512,
              networks::avx512, arithmetic::avx512, tree_kernels::avx512);
    if (has_avx2)
        offer(avx2, guarded_targets::avx2, steppers::avx2, passes::avx2,
              networks::avx2, arithmetic::avx2, tree_kernels::avx2);
#endif
    offer(baseline, guarded_targets::baseline, steppers::baseline, passes::baseline,
          networks::baseline, arithmetic::baseline, tree_kernels::baseline);
    module.attr("targets") = targets;
}
