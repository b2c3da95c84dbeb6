// Runs a keyed collective (one that members match by a key) once all have issued it: at once if its
// parameters are those cached for its key, and else after the members have exchanged theirs
// (resolved the key). Callers hold the event loop's lock, which guards the cache.

#include "group/key_resolution.h"

#include <utility>

#include "base/hash.h"
#include "base/text.h"
#include "group/mismatch.h"

namespace plait {
namespace {

using Role = KeyedRequest::Role;

// The sequence number for the call's Fingerprint, which the members compare before they run it. The
// group's leader matches calls by another hash of the key, so if two keys collide there, that
// comparison still tells them apart.
uint32_t sequence_of(const KeyedRequest& request) {
  uint64_t hash = 0;
  for (const char character : request.key)
    hash = hash * 0x100000001b3 + static_cast<uint8_t>(character);
  return static_cast<uint32_t>(hash_mix(hash, request.key.size()));
}

// Completes the call of a broadcast whose source is now known, and makes the result's array if this
// member has none.
void follow_source(KeyedRequest& request, MemberIndex root, DataType type,
                   const std::vector<int64_t>& shape) {
  Call& call = request.call;
  call.root = root;
  request.completion->source = root;
  request.shape = shape;
  if (request.role != Role::receiver_without_array) return;
  const size_t size_bytes = Array(nullptr, type, shape).size_bytes();
  const std::shared_ptr<std::byte[]> memory(new std::byte[size_bytes]);
  Array& result = request.completion->result.emplace(memory.get(), type, shape);
  result.set_owner(memory);
  call.type = type;
  call.data = {memory.get(), result.count()};
}

}  // namespace

KeyedRequest::KeyedRequest(Call of_call, std::string_view of_key)
    : Request(std::move(of_call)), key(shorten(of_key, kMaxNameBytes)), hash(hash_text(of_key)) {}

std::string KeyedRequest::subject() const { return "key " + quote(key); }

// Fills in a broadcast's source from the cache. Returns whether the call then equals the cached
// one.
bool KeyResolution::adopt_if_unchanged(KeyedRequest& request, const KeyParameters& cached) const {
  const Fingerprint& known = cached.fingerprint;
  if (request.role != Role::none) {
    const bool is_source = request.role == Role::source;
    if (known.operation != Operation::broadcast || is_source != (known.root == channel_.self()) ||
        !cached.has_shape || (is_source && request.shape != cached.shape)) {
      return false;
    }
    follow_source(request, known.root, known.type, cached.shape);
  }
  return request.call.fingerprint(sequence_of(request)) == known &&
         request.call.sizes(channel_.self()) == cached.extent;
}

CollectiveRoutine KeyResolution::run(CollectiveContext& context, KeyedRequest& request) {
  request.call.pack_inputs();
  std::optional<Failure> failure;
  bool done = false;
  Residual residual;
  if (KeyParameters* const cached = cache_.find(request.hash)) {
    if (adopt_if_unchanged(request, *cached)) {
      request.call.residual = &cached->residual;
      done = co_await attempt(context, request.call, cached->fingerprint.sequence);
      // The call may yet succeed unchanged, if only some members have compared call sites.
      if (!done) residual = std::move(cached->residual);
    } else {
      // A call with a refusal agrees with no other. So the other members' attempt() returns false,
      // and they resolve the key too.
      Call refused(Operation::barrier);
      refused.refusal = "the key has changed";
      co_await attempt(context, refused, /*sequence=*/0);
    }
  }
  if (!done) {
    CollectiveRoutine resolution = resolve(context, request, std::move(residual));
    failure = co_await resolution;
  }
  if (!failure) request.call.unpack_outputs();
  co_return failure;
}

// The failure of a broadcast that has no source, or several.
CollectiveRoutine KeyResolution::explain_sources(CollectiveContext& context, KeyedRequest& request,
                                                 std::vector<Rank> sources) const {
  co_await Until([&] { return request.completion->ask_for_call_site(); });
  const char* const call = request.role == Role::source ? "the source" : "a receiver";
  Coroutine<std::string> listing =
      list_texts(context, channel_, /*sequence=*/0,
                 with_call_site(call, request.completion->known_call_site()));
  const std::string calls = co_await listing;
  co_return Failure{
      Failure::Kind::mismatch,
      str_format("ranks disagree on {} of {}\n  a broadcast needs is_source on exactly one rank, "
                 "but it is set on {}{}",
                 request.subject(), channel_.title(),
                 sources.empty() ? "none" : describe_ranks(channel_.ranks_of(sources)), calls)};
}

// The members exchange their roles, types and shapes, which finds a broadcast's source. Then they
// run the call, and cache its parameters if they agree.
CollectiveRoutine KeyResolution::resolve(CollectiveContext& context, KeyedRequest& request,
                                         Residual residual) {
  resolutions_.fetch_add(1, std::memory_order_relaxed);
  cache_.erase(request.hash);
  Call& call = request.call;
  call.residual = &residual;
  Writer own;
  own.put(request.role).put(call.type).put_list(request.shape);
  const auto records = co_await share_records(context, channel_, /*sequence=*/0, std::move(own));

  std::vector<Rank> sources;
  int with_role = 0;
  for (MemberIndex member = 0; member < channel_.size(); ++member) {
    const auto role = Reader(records[member]).get<Role>();
    if (role != Role::none) ++with_role;
    if (role == Role::source) sources.push_back(member);
  }
  const bool has_source = with_role == channel_.size() && sources.size() == 1;
  if (has_source) {
    Reader source(records[sources[0]]);
    source.get<Role>();
    const auto type = source.get<DataType>();
    Reader::require(static_cast<size_t>(type) < kDataTypeCount);
    follow_source(request, sources[0], type, source.get_list<int64_t>());
  } else if (with_role == channel_.size()) {
    CollectiveRoutine explanation = explain_sources(context, request, std::move(sources));
    co_return co_await explanation;
  } else if (request.role != Role::none) {
    call.root = kNoRoot;  // So it differs from whatever the other members have called.
  }

  const uint32_t sequence = sequence_of(request);
  const bool agreed = co_await attempt(context, call, sequence);
  if (!agreed) {
    co_await Until([&] { return request.completion->ask_for_call_site(); });
    CollectiveRoutine outcome =
        settle_disagreement(context, channel_, call, sequence, request.subject(),
                            request.completion->known_call_site(), /*shared_sequence=*/0);
    std::optional<Failure> failure = co_await outcome;
    if (failure) co_return failure;
  }
  cache_.insert(request.hash, {call.fingerprint(sequence), call.sizes(channel_.self()), has_source,
                               request.shape, std::move(residual)});
  co_return std::nullopt;
}

}  // namespace plait
