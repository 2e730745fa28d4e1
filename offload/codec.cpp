#include "offload/codec.h"

#include <ATen/ops/empty.h>

#include <array>
#include <utility>

namespace dt::offload {
namespace {

constexpr std::array kCodecs{fp8_codec};

class PlainCodec final : public Codec {
 public:
  [[nodiscard]] std::int64_t encoded_bytes(std::int64_t numel, at::ScalarType dtype) const override {
    return numel * static_cast<std::int64_t>(c10::elementSize(dtype));
  }

  void encode(const at::Tensor& values, std::int64_t first, std::int64_t /*numel*/, at::ScalarType dtype,
              const Sink& sink) const override {
    sink(encoded_bytes(first, dtype), values.to(dtype).contiguous().view(at::kByte));
  }

  void decode(const at::Tensor& bytes, const at::Tensor& into) const override {
    into.narrow(0, 0, bytes.numel() / into.element_size()).copy_(bytes.view(into.scalar_type()));
  }
};

const PlainCodec kPlain;

} // namespace

const Codec& codec_for(const CodecRequest& request) {
  for (const auto offer : kCodecs) {
    if (const Codec* codec = offer(request)) {
      return *codec;
    }
  }
  return kPlain;
}

StoredFormat::StoredFormat(std::vector<Member> members, at::ScalarType dtype, std::int64_t numel, int shards)
    : members_(std::move(members)),
      seen_type_(dtype),
      encoded_(std::ranges::any_of(members_, [](const Member& member) { return member.codec != &kPlain; })) {
  std::int64_t end = 0;
  for (const auto& [seen, codec] : members_) {
    ranges_.push_back(encoded_ ? Range{end, end + codec->encoded_bytes(seen.size(), dtype)} : seen);
    end = round_up(ranges_.back().end, kAlignment);
  }
  numel_ = encoded_ ? round_up(end, kAlignment * shards) : numel;
}

std::int64_t StoredFormat::bytes_of(std::int64_t elements) const {
  return kPlain.encoded_bytes(elements, dtype());
}

void StoredFormat::encode(std::size_t index, std::int64_t first, const at::Tensor& values, const Sink& sink) const {
  const auto put = [&](std::int64_t offset, const at::Tensor& stored) { sink(ranges_[index].begin + offset, stored); };
  if (encoded_) {
    members_[index].codec->encode(values, first, members_[index].seen.size(), seen_type_, put);
  } else {
    put(first, values);
  }
}

void StoredFormat::decode(const at::Tensor& stored, const at::Tensor& seen) const {
  for (std::size_t index = 0; index < members_.size(); ++index) {
    const auto& [place, codec] = members_[index];
    codec->decode(stored.narrow(0, ranges_[index].begin, ranges_[index].size()),
                  seen.narrow(0, place.begin, round_up(place.size(), kAlignment)));
  }
}

at::Tensor StoredFormat::decoded(std::size_t index, const at::Tensor& stored) const {
  if (!encoded_) {
    return stored;
  }
  const auto& [place, codec] = members_[index];
  const at::Tensor values = at::empty({round_up(place.size(), kAlignment)}, seen_type_);
  codec->decode(stored, values);
  return values.narrow(0, 0, place.size());
}

} // namespace dt::offload
