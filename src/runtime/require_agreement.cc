// Checks that all members of a group made the same choice, for the layers above Group. Every member
// gathers all opinions, so all throw the same MismatchError. No state.

#include <array>

#include "base/text.h"
#include "base/variants.h"
#include "base/wire.h"
#include "plait/group.h"

namespace plait::detail {

std::vector<std::string> require_agreement(const Group& group, std::string_view subject,
                                           std::string_view opinion, std::string_view attachment) {
  Writer own;
  own.put_text(opinion).put_text(attachment);
  const std::array<uint64_t, 1> own_size = {own.bytes().size()};
  std::vector<uint64_t> sizes(group.size());
  group.all_gather(sizes, own_size);

  std::vector<std::vector<std::byte>> records(sizes.begin(), sizes.end());  // One for each size.
  group.all_gather(std::vector<Array>(records.begin(), records.end()), own.bytes());

  Variants variants;
  std::vector<std::string> attachments;
  for (Rank member = 0; member < group.size(); ++member) {
    Reader record(records[member]);
    variants.add(group.members()[member], record.get_text());
    attachments.push_back(record.get_text());
  }
  if (variants.agree()) return attachments;
  throw MismatchError(str_format("ranks disagree on {}{}", subject, variants.describe()));
}

}  // namespace plait::detail
