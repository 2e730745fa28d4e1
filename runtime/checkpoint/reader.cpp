#include "runtime/checkpoint/reader.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "base/files.h"
#include "runtime/checkpoint/contents.h"

namespace dt::runtime::checkpoint {
namespace {

namespace fs = std::filesystem;

/// Collective. Each rank gives one line for each shard; the result is by shard, and then by rank.
std::vector<std::vector<std::string>> gather_lines(Peers& peers, std::vector<std::string> own) {
  std::string text;
  for (std::string& line : own) {
    std::ranges::replace(line, '\n', ' ');
    text += line + '\n';
  }
  std::vector<std::vector<std::string>> all(own.size());
  for (const std::string& lines : peers.gather(text)) {
    std::istringstream stream(lines);
    for (std::vector<std::string>& of_shard : all) {
      std::getline(stream, of_shard.emplace_back());
    }
  }
  return all;
}

/// The same for ranks that see one file, and different for its copies. Empty if there is none.
std::string identity_of(const fs::path& file) {
  struct stat status{};
  return ::stat(file.c_str(), &status) == 0
             ? fmt::format("{} {} {}.{}", status.st_ino, status.st_size, status.st_ctim.tv_sec, status.st_ctim.tv_nsec)
             : "";
}

std::string without_period(std::string message) {
  if (message.ends_with('.')) {
    message.pop_back();
  }
  return message;
}

void hand_over(const Request& request, const Piece& piece, const at::Tensor& values) {
  const Range range = request.entries.intersect({piece.begin, piece.begin + piece.count});
  request.take(range, values.narrow(0, range.begin - piece.begin, range.size()));
}

} // namespace

Request Request::to_fill(const at::Tensor& target) {
  return {{0, target.numel()}, [flat = target.view({-1})](Range range, const at::Tensor& values) {
            flat.narrow(0, range.begin, range.size()).copy_(values);
          }};
}

Reader::Reader(Peers& peers, fs::path folder) : folder_(std::move(folder)) {
  read_manifest(peers);
  check_shards(peers);
  read_named_bytes(peers);
}

void Reader::refuse(const std::string& cause) const {
  throw DamagedCheckpoint(fmt::format("the checkpoint {} cannot be used: {}.", folder_.string(), cause));
}

void Reader::read_manifest(Peers& peers) {
  std::string text;
  std::string fault;
  try {
    if (!fs::exists(folder_ / kManifestName)) {
      throw std::runtime_error(
          fs::is_directory(folder_)
              ? fmt::format("it has no {}, so it is incomplete or dt did not write it", kManifestName)
              : "there is no such folder");
    }
    const InputFile file(folder_ / kManifestName);
    text = file.read(0, std::min(file.size(), kLargestManifest));
    fault = is_sealed(text) ? "" : fmt::format("{} is damaged: it does not match its checksum", kManifestName);
  } catch (const std::exception& error) {
    fault = without_period(error.what());
  }
  const std::vector<std::string> faults = peers.gather(fault);
  const auto root = static_cast<int>(std::ranges::find_if(faults, &std::string::empty) - faults.begin());
  if (root == peers.size()) {
    refuse(faults.front());
  }
  std::size_t length = text.size();
  peers.broadcast(&length, sizeof length, root);
  text.resize(length);
  peers.broadcast(text.data(), length, root);
  try {
    manifest_ = parse_manifest(text);
  } catch (const DamagedCheckpoint& error) {
    refuse(error.what());
  }
}

// The ranks that see the same file share out its pieces. So a shared file system is read once, and a copy on a
// machine's own disk is not taken on trust because another is sound.
void Reader::check_shards(Peers& peers) {
  const std::size_t count = manifest_.shards.size();
  std::vector<std::string> own_identities;
  for (const Shard& shard : manifest_.shards) {
    own_identities.push_back(identity_of(folder_ / shard.name));
  }
  const auto identities = gather_lines(peers, own_identities);
  shards_.resize(count);
  std::vector<std::string> own_faults(count);
  for (std::size_t index = 0; index < count; ++index) {
    const std::vector<std::string>& all = identities[index];
    const std::string& own = own_identities[index];
    try {
      if (!own.empty()) {
        check_shard(index, std::count(all.begin(), all.begin() + peers.rank(), own), std::ranges::count(all, own));
      }
    } catch (const std::exception& error) {
      own_faults[index] = without_period(error.what());
    }
  }
  const auto faults = gather_lines(peers, own_faults);
  for (std::size_t index = 0; index < count; ++index) {
    std::map<std::string, bool> sound{{"", false}};
    std::string cause = manifest_.shards[index].name + " is missing";
    for (int rank = 0; rank < peers.size(); ++rank) {
      const std::string& fault = faults[index][rank];
      sound.try_emplace(identities[index][rank], true).first->second &= fault.empty();
      cause = fault.empty() ? cause : fault;
    }
    if (std::ranges::none_of(sound, [](const auto& copy) { return copy.second; })) {
      refuse(cause);
    }
    if (!sound.at(own_identities[index])) {
      shards_[index].reset();
    }
  }
}

void Reader::check_shard(std::size_t index, std::size_t part, std::size_t parts) {
  const Shard& shard = manifest_.shards[index];
  const InputFile file(folder_ / shard.name);
  if (file.size() != shard.bytes) {
    throw std::runtime_error(
        fmt::format("{} is damaged: it has {} bytes, not {}", shard.name, file.size(), shard.bytes));
  }
  if (checksum_of(file.read(0, shard.header_bytes)) != shard.header_checksum) {
    throw std::runtime_error(shard.name + " is damaged: its header does not match its checksum");
  }
  shards_[index] = Weights::open(file.path());
  std::size_t seen = 0;
  for (const auto& [key, entry] : manifest_.entries) {
    for (const Piece& piece : entry.pieces) {
      if (piece.shard == index && seen++ % parts == part) {
        static_cast<void>(read_piece(key, piece));
      }
    }
  }
}

at::Tensor Reader::read_piece(const std::string& key, const Piece& piece) const {
  const std::string& name = manifest_.shards[piece.shard].name;
  if (!shards_[piece.shard]) {
    throw InputError(
        fmt::format("{} is on another machine. Copy all of the checkpoint's files into {}.", name, folder_.string()));
  }
  const at::ScalarType dtype = manifest_.entries.at(key).dtype;
  at::Tensor values = shards_[piece.shard]->at(piece_name(key, piece)).read();
  if (values.nbytes() != piece.count * c10::elementSize(dtype) || checksum_of(values) != piece.checksum) {
    throw std::runtime_error(fmt::format("{} is damaged: {} does not match its checksum", name, key));
  }
  if (values.scalar_type() != dtype) {
    return values.view({-1}).clone().view(dtype); // The copy is aligned for any type.
  }
  return values.view({-1});
}

std::vector<std::string> Reader::keys(const std::string& prefix) const {
  std::vector<std::string> found;
  for (auto entry = manifest_.entries.lower_bound(prefix);
       entry != manifest_.entries.end() && entry->first.starts_with(prefix); ++entry) {
    found.push_back(entry->first);
  }
  return found;
}

void Reader::read_named_bytes(Peers& peers) {
  std::map<std::string, Request> requests;
  const auto ask = [&](const std::string& prefix, NamedBytes& named) {
    for (const std::string& key : keys(prefix)) {
      std::string& bytes = named[key.substr(prefix.size())];
      bytes.resize(c10::multiply_integers(manifest_.entries.at(key).shape));
      requests[key] = Request::to_fill(at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte));
    }
  };
  ask(kSharedPrefix, shared_);
  own_.resize(manifest_.shards.size() + 1);
  for (int rank = 0; rank < std::ssize(manifest_.shards); ++rank) {
    ask(own_prefix(rank), own_[rank]);
  }
  deliver(peers, requests);
}

const NamedBytes& Reader::own(int rank) const {
  return rank >= 0 && rank < std::ssize(own_) ? own_[rank] : own_.back();
}

void Reader::deliver(Peers& peers, const std::map<std::string, Request>& requests) const {
  struct Item {
    const std::string* key;
    const Piece* piece;
    /// The request is null unless this rank wants some of the piece.
    const Request* request;
  };
  constexpr char kHas = '+';
  constexpr char kLacks = '?';
  std::vector<Item> items;
  std::string marks;
  for (const auto& [key, entry] : manifest_.entries) {
    const auto request = requests.find(key);
    for (const Piece& piece : entry.pieces) {
      const bool wanted = request != requests.end() &&
                          !request->second.entries.intersect({piece.begin, piece.begin + piece.count}).empty();
      items.push_back({&key, &piece, wanted ? &request->second : nullptr});
      marks += shards_[piece.shard] ? kHas : (wanted ? kLacks : ' ');
    }
  }

  // What must travel goes first, so that no rank waits while another reads for itself.
  const std::vector<std::string> all = peers.gather(marks);
  for (std::size_t index = 0; index < items.size(); ++index) {
    const auto first = [&](char mark) {
      return static_cast<int>(std::ranges::find(all, mark, [&](const std::string& own) { return own.at(index); }) -
                              all.begin());
    };
    if (first(kLacks) == peers.size()) {
      continue;
    }
    auto& [key, piece, request] = items[index];
    const int root = first(kHas);
    const at::Tensor values = root >= peers.size() || root == peers.rank()
                                  ? read_piece(*key, *piece)
                                  : at::empty({piece->count}, manifest_.entries.at(*key).dtype);
    peers.broadcast(values.data_ptr(), values.nbytes(), root);
    if (request != nullptr) {
      hand_over(*std::exchange(request, nullptr), *piece, values);
    }
  }
  for (const auto& [key, piece, request] : items) {
    if (request != nullptr) {
      hand_over(*request, *piece, read_piece(*key, *piece));
    }
  }
}

at::Tensor Reader::read(const std::string& key) const {
  const Entry& entry = manifest_.entries.at(key);
  at::Tensor whole = at::empty(entry.shape, entry.dtype);
  const Request request = Request::to_fill(whole);
  for (const Piece& piece : entry.pieces) {
    hand_over(request, piece, read_piece(key, piece));
  }
  return whole;
}

} // namespace dt::runtime::checkpoint
