// Python bindings of the oblivious kernels. They take arrays of any strides, and check their shapes.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <bitset>
#include <string_view>
#include <vector>

#include "team.h"

namespace nb = nanobind;

namespace glovebox {
namespace {

using In = nb::ndarray<nb::ro, nb::device::cpu>;
using Out = nb::ndarray<nb::c_contig, nb::device::cpu>;
// A set of axes.
using Axes = std::bitset<64>;

void require(bool holds) {
    if (!holds) throw nb::value_error("the operands do not fit each other");
}

Axes between(Size first, Size last) {
    require(0 <= first && first <= last && last <= 64);
    return ~Axes() >> (64 - (last - first)) << first;
}

// An array as a Tensor, whose rows and columns are some of its axes. The others are its stack.
class View : public Tensor {
  public:
    template <class Array>
    View(const Array& x, Axes row_axes, Axes column_axes = {})
        : shape(x.shape_ptr(), x.shape_ptr() + x.ndim()) {
        require(x.ndim() < 64 && ((row_axes | column_axes) >> x.ndim()).none());
        data = (char*)x.data(), element = element_of(x.dtype());
        require(reinterpret_cast<std::uintptr_t>(data) % x.itemsize() == 0);
        const auto walk = [&](Axes chosen, Axis* axes) {
            Walk found = {axes, 0, 1};
            for (size_t axis = 0; axis < x.ndim(); ++axis) {
                const Axis own = {Size(x.shape(axis)), x.stride(axis)};
                if (!chosen[axis] || own.size == 1) continue;
                found.size *= own.size;
                Axis* last = found.rank ? axes + found.rank - 1 : nullptr;
                if (last && last->stride == own.size * own.stride)
                    *last = {last->size * own.size, own.stride};
                else axes[found.rank++] = own;
            }
            if (!found.rank) axes[found.rank++] = {1, 1};
            require(found.rank <= kMaxAxes || !x.size());
            return found;
        };
        stack = walk(~(row_axes | column_axes), axes_[0]);
        rows = walk(row_axes, axes_[1]), columns = walk(column_axes, axes_[2]);
    }
    View(const View&) = delete;

    bool is_empty() const { return !stack.size || !rows.size || !columns.size; }
    bool is_integer() const { return element == Element::kInt32 || element == Element::kInt64; }
    bool is_like(const View& other) const { return element == other.element && shape == other.shape; }

    const std::vector<Size> shape;

  private:
    static Element element_of(nb::dlpack::dtype dtype) {
        if (dtype == nb::dtype<bool>()) return Element::kBool;
        if (dtype == nb::dtype<std::int32_t>()) return Element::kInt32;
        if (dtype == nb::dtype<std::int64_t>()) return Element::kInt64;
        require(dtype == nb::dtype<float>() || dtype == nb::dtype<double>());
        return dtype.bits == 32 ? Element::kFloat32 : Element::kFloat64;
    }

    Axis axes_[3][64];
};

// The operands of a lookup, which must fit each other.
struct LookupViews {
    const View table, ids, rows;

    template <class Table, class Rows>
    LookupViews(const Table& whole, const In& numbers, const Rows& some)
        : table(whole, 1, between(1, whole.ndim())), ids(numbers, between(0, numbers.ndim())),
          rows(some, between(0, numbers.ndim()), between(numbers.ndim(), some.ndim())) {
        require(ids.is_integer() && table.element == rows.element);
        require(ids.rows.size == rows.rows.size && table.columns.size == rows.columns.size);
    }

    Lookup lookup() const { return {table, ids, rows}; }
    bool is_empty() const { return table.is_empty() || rows.is_empty(); }
};

// A TensorType's elements along some axes.
Size count(nb::handle type, Size first, Size last = 64) {
    const nb::object shape = type[0];
    Size size = 1;
    for (Size axis = first; axis < std::min(last, Size(nb::len(shape))); ++axis)
        size *= nb::cast<Size>(shape[axis]);
    return size;
}

// An element as wide as a TensorType's.
Element width_of(nb::handle type) {
    const int bytes = nb::cast<int>(type[1].attr("itemsize"));
    return bytes == 1 ? Element::kBool : bytes == 4 ? Element::kInt32 : Element::kInt64;
}

// How a lookup is divided among threads.
struct Division {
    Size parts, bytes;

    Division(const Networks& networks, Size rows, Size ids, Size words, bool adds, int threads) {
        require(rows < kTooLong && threads > 0);
        const Size worth =
            Size(std::clamp(networks.lookup_cost(rows, ids, words) / 2e4, 1.0, double(threads)));
        parts = std::min(worth, networks.lookup_parts(rows, ids, words, adds));
        bytes = networks.lookup_bytes(rows, ids, words);
    }
};

void look_up(const Networks& networks, const Lookup& lookup, bool adds, int threads) {
    const Size words = lookup.table.columns.size * words_of(lookup.table.element);
    const Division division(networks, lookup.table.rows.size, lookup.ids.rows.size, words, adds,
                            threads);
    const nb::gil_scoped_release released;
    const FixedFloatFlags flags;
    const Tensor& table = lookup.table;
    const Size bytes =
        networks.tally_bytes(table.rows.size, lookup.ids.rows.size, table.columns.size, table.element);
    if (adds && bytes) return networks.tally(lookup, Workspace(bytes).data, team_of(threads));
    const Workspace workspace(division.parts * division.bytes);
    const auto kernel = adds ? networks.scatter_add : networks.gather;
    if (division.parts == 1) return kernel(lookup, 0, 1, workspace.data, team_of(threads));
    Pool::shared().run(division.parts, threads, [&](Size part, char*) {
        kernel(lookup, part, division.parts, workspace.data + part * division.bytes, team_of(1));
    });
}

void bind_networks(nb::module_& module, const Networks& networks) {
    // A converted output would be a copy, and the result would be lost.
    const auto any = nb::arg();
    const auto exact = nb::arg().noconvert();
    module.def(
        "workspace",
        [&networks](nb::str op, Size axis, int threads, nb::handle out, nb::args inputs) -> Size {
            const std::string_view name = op.c_str();
            if (!count(out, 0)) return 0;
            if (name == "lexsort")
                return networks.lexsort_bytes(count(out, 0, axis - 1), count(out, axis),
                                              count(out, axis - 1, axis), threads);
            const bool carries = name == "sort" || name == "oblivious_sort";
            if (carries || name == "argsort" || name == "oblivious_argsort") {
                const bool secret = name != "sort" && name != "argsort";
                const nb::handle keys = inputs[carries];
                const Size length = count(keys, axis, axis + 1), all = count(keys, 0);
                const Size words = carries ? count(out, 0) / all * words_of(width_of(out)) : 0;
                return networks.sort_bytes(all / length, length, width_of(keys), words, secret,
                                           threads);
            }
            const bool adds = name == "oblivious_scatter_add";
            if ((!adds && name != "oblivious_gather") || !count(inputs[0], 0) || !count(inputs[1], 0))
                return 0;
            const Size tallying = networks.tally_bytes(count(inputs[0], 0, 1), count(inputs[1], 0),
                                                       count(inputs[0], 1), width_of(out));
            if (adds && tallying) return tallying;
            const Division division(networks, count(inputs[0], 0, 1), count(inputs[1], 0),
                                    count(inputs[0], 1) * words_of(width_of(out)), adds, threads);
            return division.parts * division.bytes;
        });
    module.def("sort", [&networks](In values, In keys, Size axis, Out out, bool secret, int threads) {
        const bool carries = values.is_valid();
        const Axes along = between(axis, axis + 1), trailing = between(keys.ndim(), out.ndim());
        const View key(keys, along), result(out, along, trailing),
            carried(carries ? values : keys, along, trailing);
        require(std::equal(key.shape.begin(), key.shape.end(), result.shape.begin()));
        require(carries ? carried.is_like(result) : result.element == Element::kInt64);
        require(key.rows.size < kTooLong && threads > 0);
        if (result.is_empty()) return;
        const Size words = carries ? result.columns.size * words_of(result.element) : 0;
        const nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        const Workspace workspace(
            networks.sort_bytes(key.stack.size, key.rows.size, key.element, words, secret, threads));
        networks.sort(key, carries ? &carried : nullptr, result, secret, workspace.data,
                      team_of(threads));
    }, nb::arg().none(), any, any, exact, any, any);
    module.def("lexsort", [&networks](In x, Size keys, Size run, Out out, int threads) {
        const Axes rows = between(Size(x.ndim()) - 1, x.ndim());
        const View records(x, rows, rows >> 1), result(out, rows, rows >> 1);
        require(x.ndim() > 1 && records.element == Element::kInt32 && records.is_like(result));
        require(0 < keys && keys <= records.columns.size && run > 0 && !(run & (run - 1)) && threads > 0);
        if (result.is_empty()) return;
        const nb::gil_scoped_release released;
        const Workspace workspace(
            networks.lexsort_bytes(records.stack.size, records.rows.size, records.columns.size, threads));
        networks.lexsort(records, result.data, keys, run, workspace.data, team_of(threads));
    }, any, any, any, exact, any);
    module.def("segment_scan", [&networks](nb::str op, In x, In starts, Size axis, Out out, int threads) {
        static constexpr std::string_view names[] = {"first", "sum", "max"};
        const Size place = std::find(names, std::end(names), op.c_str()) - names;
        const Axes along = between(axis, axis + 1);
        const View terms(x, along), flags(starts, along), result(out, along);
        require(place < Size(std::size(names)) && terms.is_like(result) && threads > 0);
        require(flags.element == Element::kBool && flags.shape == terms.shape);
        const nb::gil_scoped_release released;
        const FixedFloatFlags fixed;
        if (!terms.is_empty()) networks.scan_segments(Scan(place), terms, flags, result, team_of(threads));
    }, any, any, any, any, exact, any);
    module.def("oblivious_gather", [&networks](In table, In ids, Out out, int threads) {
        const LookupViews views(table, ids, out);
        if (views.is_empty()) std::fill_n((char*)out.data(), out.nbytes(), 0);
        else look_up(networks, views.lookup(), false, threads);
    }, any, any, exact, any);
    module.def("oblivious_scatter_add", [&networks](Out table, In ids, In rows, int threads) {
        const LookupViews views(table, ids, rows);
        if (!views.is_empty()) look_up(networks, views.lookup(), true, threads);
    }, exact, any, any, any);
}

// The product of floats is the planner's step, here outside a routine.
void multiply_floats(const Stepper& stepper, const Tensor& a, const Tensor& b, const Tensor& out,
                     int threads) {
    const int width = bytes_of(a.element);
    const Operand operands[] = {{0, width, 0, a.stack, a.rows, a.columns},
                                {1, width, 0, b.stack, b.rows, b.columns},
                                {2, width, 0, out.stack, out.rows, out.columns}};
    char* const buffers[] = {a.data, b.data, out.data};
    Step step = {};
    step.kind = kProduct, step.width = width, step.reads = 2, step.writes = 1, step.operands = operands;
    const Size parts = stepper.cost(step) < 2e4 ? 1 : std::min(Size(threads), stepper.most_parts(step));
    Pool::shared().run(parts, threads, [&](Size part, char* scratch) {
        stepper.run(step, {part, parts, buffers, scratch});
    });
}

void bind_arithmetic(nb::module_& module, const Arithmetic& kernels, const Stepper& stepper) {
    const auto any = nb::arg();
    const auto exact = nb::arg().noconvert();
    module.def("reduce", [&kernels](nb::str op, In x, nb::tuple axes, Out out, int threads) {
        static constexpr std::string_view names[] = {"sum", "max", "min", "argmax", "argmin"};
        const Size place = std::find(names, std::end(names), op.c_str()) - names;
        Axes reduced;
        for (nb::handle axis : axes)
            reduced |= between(nb::cast<int>(axis), nb::cast<int>(axis) + Size(1));
        const View terms(x, reduced), result(out, {});
        require(place < Size(std::size(names)) && result.stack.size == terms.stack.size && threads > 0);
        require(result.element ==
                (Reducer(place) < Reducer::kArgmax ? terms.element : Element::kInt64));
        const nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        if (terms.is_empty()) std::fill_n(result.data, out.nbytes(), 0);
        else kernels.reduce(Reducer(place), terms, result.data, team_of(threads));
    }, any, any, any, exact, any);
    module.def("cumsum", [&kernels](In x, Size axis, Out out, int threads) {
        const View terms(x, between(axis, axis + 1)), result(out, between(axis, axis + 1));
        require(terms.is_like(result) && terms.element != Element::kBool && threads > 0);
        const nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        if (!terms.is_empty()) kernels.cumsum(terms, result, team_of(threads));
    }, any, any, exact, any);
    module.def("add_to", [&kernels](nb::ndarray<nb::device::cpu> total, In update) {
        const Size rank = total.ndim(), last = std::max(rank - 1, Size(0));
        const View sums(total, between(0, last), between(last, rank));
        const View terms(update, between(0, last), between(last, rank));
        require(sums.is_like(terms));
        const nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        if (!sums.is_empty()) kernels.add_rows(sums, terms, nullptr);
    }, exact, any);
    module.def("gather", [&kernels](In table, In ids, Out out) {
        const LookupViews views(table, ids, out);
        const nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        if (views.is_empty()) std::fill_n((char*)out.data(), out.nbytes(), 0);
        else kernels.take_rows(views.lookup());
    }, any, any, exact);
    module.def("scatter_add", [&kernels](Out table, In ids, In rows) {
        const LookupViews views(table, ids, rows);
        const nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        if (!views.is_empty()) kernels.add_rows(views.table, views.rows, &views.ids);
    }, exact, any, any);
    module.def("multiply", [&kernels, &stepper](In a, In b, Out out, int threads) {
        const Size rank = out.ndim();
        const Axes rows = between(rank - 2, rank - 1), columns = rows << 1;
        const View left(a, rows, columns), right(b, rows, columns), result(out, rows, columns);
        require(left.element == result.element && right.element == result.element);
        require(left.stack.size == result.stack.size && right.stack.size == result.stack.size);
        require(left.rows.size == result.rows.size && right.columns.size == result.columns.size);
        require(left.columns.size == right.rows.size && result.element != Element::kBool &&
                threads > 0);
        const nb::gil_scoped_release released;
        const FixedFloatFlags flags;
        if (left.is_empty() || right.is_empty()) std::fill_n(result.data, out.nbytes(), 0);
        else if (result.is_integer()) kernels.multiply(left, right, result.data, team_of(threads));
        else multiply_floats(stepper, left, right, result, threads);
    }, any, any, exact, any);
}

}  // namespace

void bind_oblivious(nb::module_& module, const Networks& networks, const Arithmetic& kernels,
                    const Stepper& stepper) {
    bind_networks(module, networks);
    bind_arithmetic(module, kernels, stepper);
}

}  // namespace glovebox
