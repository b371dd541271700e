// Python bindings of the secret-sharing kernels. Each checks shapes and releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include "../steps/pool.h"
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
    require(!x.size() || x.shape(1) == 1 || x.stride(1) == 1);
    return {x.data(), Size(x.shape(0)), Size(x.shape(1)), Size(x.stride(0))};
}

template <class T>
Rows<T> shaped(const Matrix<T>& x, std::size_t rows, std::size_t columns) {
    require(x.shape(0) == rows && x.shape(1) == columns);
    return rows_of(x);
}

// The data of a list that must have one element for each row of x or, unless `row`, each column.
template <class T, class M>
T* one_each(const List<T>& list, const M& x, bool row) {
    require(list.shape(0) == x.shape(row ? 0 : 1));
    return list.data();
}

// The elements of each vector that go with the rows of x from `start` on, or else with its columns.
template <class T, class M>
Rows<T> part_for(const Matrix<T>& vectors, const M& x, std::size_t start, bool row) {
    if (!row) return shaped(vectors, kVectors, x.shape(1));
    require(start <= vectors.shape(1) && x.shape(0) <= vectors.shape(1) - start);
    const Rows<T> all = shaped(vectors, kVectors, vectors.shape(1));
    return {all.data + start, all.rows, Size(x.shape(0)), all.stride};
}

template <class T>
void bind_checksums(nb::module_& module, AddChecksums<T> kernel) {
    const auto exact = nb::arg().noconvert();
    module.def("add_checksums", [kernel](Matrix<const std::int32_t> x, std::size_t start, bool down,
                                         Matrix<const T> vectors, Matrix<std::int64_t> sums) {
        nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        const Rows<std::int64_t> to = part_for(sums, x, start, !down);
        kernel(rows_of(x), down, part_for(vectors, x, start, down),
               {reinterpret_cast<std::uint64_t*>(to.data), to.rows, to.columns, to.stride});
    }, exact, exact, exact, exact, exact);
}

}  // namespace

void bind_passes(nb::module_& module, const Passes& passes) {
    using Floats = Matrix<const float>;
    using Integers = Matrix<const std::int32_t>;
    using Scales = List<const double>;
    using Marks = List<const std::uint8_t>;
    const auto exact = nb::arg().noconvert();
    module.def("equilibrate", [&passes](Floats x, bool down, List<double> balance, List<double> factors) {
        nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        passes.equilibrate(rows_of(x), down, one_each(balance, x, down), one_each(factors, x, down));
    }, exact, exact, exact, exact);
    module.def("choose", [&passes](Floats x, bool down, Scales balance, std::size_t count,
                                   List<std::uint8_t> local) {
        nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        require(count <= local.shape(0));
        passes.choose(rows_of(x), down, one_each(balance, x, down), count, one_each(local, x, down));
    }, exact, exact, exact, exact, exact);
    module.def("take", [&passes](Floats x, bool down, Marks local, Matrix<float> out) {
        nb::gil_scoped_release released;
        require(out.shape(0) <= kMostLocal);
        passes.take(rows_of(x), down, one_each(local, x, down), shaped(out, out.shape(0), x.shape(down)));
    }, exact, exact, exact, exact);
    module.def("measure", [&passes](Floats x, bool down, List<double> weights, Marks local, Size missing,
                                    std::optional<double> other_peak, List<double> scales,
                                    Matrix<double> bounds) {
        nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        return passes.measure(rows_of(x), down, one_each(weights, x, down), one_each(local, x, down),
                              missing, other_peak ? &*other_peak : nullptr, one_each(scales, x, !down),
                              shaped(bounds, kBounds, scales.shape(0)));
    }, exact, exact, exact, exact, exact, nb::arg().none(), exact, exact);
    bind_checksums(module, passes.add_narrow_checksums);
    bind_checksums(module, passes.add_wide_checksums);
    module.def("to_integers", [&passes](Floats x, Scales rows, Scales columns,
                                        Matrix<std::int32_t> out) {
        nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        passes.to_integers(rows_of(x), one_each(rows, x, true), one_each(columns, x, false),
                           shaped(out, x.shape(0), x.shape(1)));
    }, exact, exact, exact, exact);
    module.def("to_floats", [&passes](Integers x, Matrix<const double> rows,
                                      Matrix<const double> columns, Floats local, bool add,
                                      Matrix<float> out) {
        const std::size_t m = x.shape(0), n = x.shape(1);
        nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        passes.to_floats(rows_of(x), shaped(rows, kBounds, m), shaped(columns, kBounds, n),
                         shaped(local, m, n), add, shaped(out, m, n));
    }, exact, exact, exact, exact, exact, exact);
}

}  // namespace glovebox
