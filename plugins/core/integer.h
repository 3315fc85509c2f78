#pragma once

#include <cstdint>

#include "core/tensor.h"

namespace trtgraft {

template <typename A, typename B>
GRAFT_HD constexpr auto divide_up(A a, B b) {
  return (a + b - 1) / b;
}

template <typename A, typename B>
GRAFT_HD constexpr auto round_up(A a, B b) {
  return divide_up(a, b) * b;
}

// Division by a constant of the launch, as a multiply and a shift. Both numbers are below 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(static_cast<uint32_t>(value > 0 ? value : 1)) {
    while ((uint64_t{1} << shift_) < value_) ++shift_;
    magic_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value_) << 32) / value_ + 1);
  }

  GRAFT_HD uint32_t value() const { return value_; }
  GRAFT_HD uint32_t divide(uint32_t n) const {
    return (static_cast<uint32_t>((uint64_t{n} * magic_) >> 32) + n) >> shift_;
  }
  // Returns n modulo the divisor, and leaves the quotient in n.
  GRAFT_HD uint32_t split(uint32_t& n) const {
    const uint32_t whole = n;
    n = divide(whole);
    return whole - n * value_;
  }

 private:
  uint32_t value_ = 1, magic_ = 1, shift_ = 0;
};

}  // namespace trtgraft
