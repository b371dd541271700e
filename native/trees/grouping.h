// A network that brings rows with equal keys together. It is set once, and then moves each plane.
//
// For each bit of the key, a butterfly network sends the rows without the bit to the front, in order,
// and the others to the back, in reverse. That needs only log n stages, and keeps together the rows
// that earlier bits brought together. A row's place is lane * vectors + vector, so the first stages
// swap between vectors, and the rest are one permutation of each vector's lanes.
#pragma once

#include "planes.h"

namespace glovebox {
namespace {
namespace trees {

class Grouping {
    // While the network is set, a row's word has its destination, its lane and its key.
    static constexpr int kLaneAt = 16, kKeyAt = 24;
    // So many stages are done in registers.
    static constexpr int kFused = 3;
    // The permutations of so many vectors share one vector of switches.
    static constexpr int kPacked = 8;

  public:
    // `vectors` is a power of two, and there are at most 2^16 rows.
    Grouping(Size vectors, int key_bits, Words* switches)
        : vectors_(vectors), stages_(__builtin_ctzll(vectors)), key_bits_(key_bits), switches_(switches) {}

    // The switches of one bit take at most a plane, with up to 2^12 vectors.
    static Size planes_for(int key_bits) { return key_bits; }

    // Sets the switches, and groups the keys.
    void set(Words* keys) const {
        for (Size v = 0; v < vectors_; ++v) keys[v] <<= kKeyAt;
        Words* switches = switches_;
        for (int bit = 0; bit < key_bits_; ++bit) {
            address(keys, kKeyAt + bit);
            switches = between_vectors<true>(keys, switches);
            for (Words* at = keys; at < keys + vectors_; at += kPacked) {
                Words sources = {};
                UNROLL for (int i = 0; i < kPacked; ++i) {
                    at[i] = between_lanes(at[i], std::make_integer_sequence<int, kWords>());
                    sources |= shifted_left(at[i] >> kLaneAt & 15, 4 * i);
                }
                *switches++ = sources;
            }
        }
        for (Size v = 0; v < vectors_; ++v) keys[v] >>= kKeyAt;
    }

    void move(Words* plane) const {
        Words* switches = switches_;
        for (int bit = 0; bit < key_bits_; ++bit) {
            switches = between_vectors<false>(plane, switches);
            for (Words* at = plane; at < plane + vectors_; at += kPacked) {
                const Words sources = *switches++;
                UNROLL for (int i = 0; i < kPacked; ++i) at[i] = permuted(at[i], sources >> 4 * i);
            }
        }
    }

  private:
    // Gives each row its destination and its lane.
    void address(Words* keys, int bit) const {
        Words counts = {}, before = {};  // Of rows with the bit.
        for (Size v = 0; v < vectors_; ++v) counts -= has_bit(keys[v], bit);
        const Words lanes = lane_numbers<float>(0);
        UNROLL for (Word lane = 0; lane < kWords; ++lane) before += (lanes > lane) & counts[lane];
        Words front = lanes * Word(vectors_) - before, back = Word(vectors_ * kWords - 1) - before;
        for (Size v = 0; v < vectors_; ++v) {
            const Words has = has_bit(keys[v], bit);
            keys[v] = (keys[v] & -(1 << kKeyAt)) | lanes << kLaneAt | (has & back) | (~has & front);
            back += has, front += has + 1;
        }
    }

    // Returns the switches that follow its own.
    template <bool Sets>
    Words* between_vectors(Words* plane, Words* switches) const {
        for (int stage = 0; stage < stages_;) {
            // Any number of stages above 1 is a sum of twos and threes.
            const int fused = (stages_ - stage) % kFused ? 2 : kFused;
            if (fused == 2) sweep<Sets, 2>(plane, stage, switches);
            else sweep<Sets, kFused>(plane, stage, switches);
            stage += fused, switches += vectors_ >> fused;
        }
        return switches;
    }

    // Some stages from `first`. Each group of vectors has one vector of switches, with a bit for each swap.
    template <bool Sets, int Stages>
    void sweep(Words* plane, int first, Words* switches) const {
        constexpr int kCount = 1 << Stages;
        const Size step = Size(1) << first, vectors = vectors_;
        for (Size start = 0; start < vectors; start += kCount * step)
            for (Words* at = plane + start; at < plane + start + step; ++at) {
                Words x[kCount], swaps = Sets ? Words{} : *switches;
                UNROLL for (int i = 0; i < kCount; ++i) x[i] = in_register<Word>(at[i * step]);
                int swap = 0;
                UNROLL for (int stage = 0; stage < Stages; ++stage)
                    UNROLL for (int low = 0; low < kCount; ++low) {
                        const int high = low | 1 << stage;
                        if (low == high) continue;
                        if (Sets) swaps |= (x[low] >> (first + stage) & 1) << swap;
                        const Words a = x[low], b = x[high];
                        x[low] = by_bit(swaps, swap, b, a), x[high] = by_bit(swaps, swap, a, b);
                        ++swap;
                    }
                UNROLL for (int i = 0; i < kCount; ++i) at[i * step] = x[i];
                if (Sets) *switches = swaps;
                ++switches;
            }
    }

    // The last stages, for the keys. A row that is in the wrong half of its pair changes places.
    template <int Stage = 0, int... Lane>
    ALWAYS_INLINE Words between_lanes(Words x, std::integer_sequence<int, Lane...> lanes) const {
        using T = Word;
        x = by_bit((x >> stages_) ^ Words{Lane...}, Stage, SHUFFLE(x, x, (Lane ^ 1 << Stage)...), x);
        if constexpr (Stage + 1 < kLaneBits) return between_lanes<Stage + 1>(x, lanes);
        return x;
    }

    const Size vectors_;
    const int stages_, key_bits_;
    Words* const switches_;
};

}  // namespace trees
}  // namespace
}  // namespace glovebox
