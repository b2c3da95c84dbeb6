#pragma once

#include <string>
#include <vector>

#include "collective/call.h"
#include "plait/array.h"

namespace plait {

// Checks a user's arguments and fills in a Call. Each method throws ArgumentError, naming the
// argument, to refuse them. A builder makes one call, on its caller's thread, and shares nothing. A
// "part" is the piece of an input or output that goes to, or comes from, one member.
class CallBuilder {
 public:
  // Borrows `call`. `size` is the number of members.
  CallBuilder(Call& call, MemberIndex self, int size) : call_(call), self_(self), size_(size) {}

  void all_reduce(const Array& data, Reduction reduction);
  void reduce(const Array& data, Rank root, Reduction reduction);
  void broadcast(const Array& data, Rank root);
  void all_gather(const Parts& output, const Array& input);
  void gather(const Parts& output, const Array& input, Rank root);
  void scatter(const Array& output, const Parts& input, Rank root);
  void reduce_scatter(const Array& output, const Parts& input, Reduction reduction);
  void all_to_all(const Parts& output, const Parts& input);
  // For send, recv, and a broadcast whose root is not known yet.
  void transfer(const Array& data, bool sending);

  // Follows one of the methods above.
  void compress(Compression compression);

  // Throws unless `rank` is a member.
  void check_rank(std::string_view argument, Rank rank) const;

 private:
  enum class Use : uint8_t { read, write, both };

  // An array as the user passed it, kept to look for overlaps.
  struct Argument {
    const Array* array;
    std::string_view name;
    int index;  // In a list of parts, or -1.
    Use use;
    const void* own_part;  // Where this member's own part begins; null if it is not in this array.
    size_t own_count;      // The elements in that part, if own_part is set.

    std::string describe() const;
  };

  void set_root(Rank root);
  void set_reduction(Reduction reduction);
  // Checks one array. Returns its elements, or a packed copy's if it is strided.
  Region lay_out(const Argument& argument);
  // For the only array of a call, which has nothing to overlap.
  Region one_array(const Array& data, Use use);
  // These three also record the argument for check_own_part_and_overlaps().
  Region add(const Array& array, std::string_view name, Use use);
  std::vector<Region> add(const Parts& parts, std::string_view name, Use use);
  std::vector<Region> cut(const Parts& parts, std::string_view name, Use use);
  void check_own_part_and_overlaps();

  Call& call_;
  const MemberIndex self_;
  const int size_;
  std::vector<Argument> arguments_;
};

}  // namespace plait
