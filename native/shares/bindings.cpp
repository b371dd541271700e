// Python bindings of the secret-sharing kernels. Each checks shapes and releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "passes.h"

namespace nb = nanobind;

namespace glovebox {
namespace {

template <class T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;
template <class T>
using List = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void require(bool condition) {
    if (!condition) throw nb::value_error("the shapes or strides do not match");
}

template <class T>
Rows<T> rows_of(const Matrix<T>& x) {
    require(x.shape(1) <= 1 || x.stride(1) == 1);
    return {x.data(), Size(x.shape(0)), Size(x.shape(1)), Size(x.stride(0))};
}

// The data of a list that must have one element for each row of x or, unless `row`, each column.
template <class T, class M>
T* one_each(const List<T>& list, const M& x, bool row) {
    require(list.shape(0) == x.shape(row ? 0 : 1));
    return list.data();
}

template <class T>
void bind_products(nb::module_& module, AddProducts<T> kernel) {
    const auto exact = nb::arg().noconvert();
    module.def("add_products", [kernel](Matrix<const std::int32_t> x, bool down,
                                        List<const T> weights, List<std::int64_t> sums) {
        nb::gil_scoped_release released;
        kernel(rows_of(x), down, one_each(weights, x, down),
               reinterpret_cast<std::uint64_t*>(one_each(sums, x, !down)));
    }, exact, exact, exact, exact);
}

}  // namespace

void bind_passes(nb::module_& module, const Passes& passes) {
    using Floats = Matrix<const float>;
    using Integers = Matrix<const std::int32_t>;
    using Scales = List<const double>;
    const auto exact = nb::arg().noconvert();
    module.def("add_squares", [&passes](Floats x, bool down, bool skip_nan, Scales weights,
                                        List<double> sums) {
        nb::gil_scoped_release released;
        passes.add_squares(rows_of(x), down, skip_nan, one_each(weights, x, down),
                           one_each(sums, x, !down));
    }, exact, exact, exact, exact, exact);
    bind_products(module, passes.add_narrow_products);
    bind_products(module, passes.add_wide_products);
    module.def("to_integers", [&passes](Floats x, Scales rows, Scales columns,
                                        Matrix<std::int32_t> out) {
        require(x.shape(0) == out.shape(0) && x.shape(1) == out.shape(1));
        nb::gil_scoped_release released;
        passes.to_integers(rows_of(x), one_each(rows, x, true), one_each(columns, x, false),
                           rows_of(out));
    }, exact, exact, exact, exact);
    module.def("to_floats", [&passes](Integers x, Scales rows, Scales columns, bool add,
                                      Matrix<float> out) {
        require(x.shape(0) == out.shape(0) && x.shape(1) == out.shape(1));
        nb::gil_scoped_release released;
        passes.to_floats(rows_of(x), one_each(rows, x, true), one_each(columns, x, false), add,
                         rows_of(out));
    }, exact, exact, exact, exact, exact);
}

}  // namespace glovebox
