#include "comm/world.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <deque>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "comm/backoff.h"
#include "comm/mpi_session.h"
#include "comm/watchdog.h"

// Note [Headers first]
// A collective starts with a header from each rank to each other, which names the call and carries the data if that
// is short. While a rank waits for headers, MPI holds no pointer of the caller's, so the wait can last for hours, sleep
// and be given up. Long data moves only once every rank is known to be in the same call and polling. An empty
// header says that the rank has left.

namespace dt::comm {
namespace {

using namespace std::chrono_literals;
using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

// A piece is far below MPI's limit of 2^31, so that finished pieces show whether a transfer is moving.
constexpr std::size_t kPieceBytes = std::size_t{4} << 20;
constexpr std::size_t kInlineBytes = 2048;

enum class Call : std::uint8_t { Barrier, AllReduce, Broadcast, AllGather, AllToAll, SharedGather, SharedExchange };
constexpr std::array kCallNames{"barrier",
                                "all_reduce",
                                "broadcast",
                                "all_gather",
                                "all_to_all",
                                "all_gather in shared memory",
                                "all_to_all in shared memory"};

struct Header {
  Call call = Call::Barrier;
  std::int32_t argument = 0; // It is the root, or the way to combine.
  std::uint64_t bytes = 0;   // This many go from one rank to another.

  bool operator==(const Header&) const = default;

  [[nodiscard]] std::string text() const {
    std::string result = kCallNames.at(static_cast<std::size_t>(call));
    if (call == Call::Broadcast) {
      result += " from rank " + std::to_string(argument);
    } else if (call == Call::AllReduce) {
      result += static_cast<Combine>(argument) == Combine::Sum ? " (sum)" : " (max)";
    }
    return call == Call::Barrier ? result : result + " of " + std::to_string(bytes) + " bytes a rank";
  }
};

std::vector<std::byte> pack(const Header& header, ConstBytes data) {
  std::vector<std::byte> bytes(sizeof header + data.size());
  std::memcpy(bytes.data(), &header, sizeof header);
  std::ranges::copy(data, bytes.begin() + sizeof header);
  return bytes;
}

std::size_t part_bytes(std::size_t whole, int ranks) {
  if (whole % ranks != 0) {
    throw std::invalid_argument(std::to_string(whole) + " bytes do not make " + std::to_string(ranks) + " equal parts");
  }
  return whole / ranks;
}

void check_rank(int rank, int size) {
  if (rank < 0 || rank >= size) {
    throw std::invalid_argument("there is no rank " + std::to_string(rank) + " in a world of " + std::to_string(size));
  }
}

} // namespace

struct World::State {
  explicit State(MpiSession* mpi) : session(mpi) {}

  MpiSession* session; // It is null in a world of one, and in a rehearsal.
  bool is_rehearsal = false;
  int rank = session != nullptr ? session->rank() : 0;
  int size = session != nullptr ? session->size() : 1;
  std::vector<int> local_ranks = session != nullptr ? session->local_ranks() : std::vector{0};
  int number = session != nullptr ? session->join() : 0;
  int header_tag = MpiSession::first_tag(number);
  int data_tag = header_tag + 1;
  int message_tag = header_tag + 2;
  std::atomic<bool> abandoned = false;
  std::exception_ptr broken; // After a collective has thrown, the ranks' headers are out of step for good.
  std::deque<Message> to_self;
  std::vector<std::byte> inbox;
  std::vector<MPI_Request> requests;
  std::vector<int> finished;

  void throw_if_abandoned() const {
    if (abandoned) {
      throw PeerFailure("rank " + std::to_string(rank) + " stopped waiting for the other ranks after a failure");
    }
  }

  /// Every collective runs here. `to(r)` and `from(r)` give the bytes for and from another rank: `header.bytes`, or
  /// none.
  template <class To, class From>
  void collective(const Header& header, To to, From from) {
    throw_if_abandoned();
    if (broken) {
      std::rethrow_exception(broken);
    }
    if (is_rehearsal) {
      for (int peer = 1; peer < size; ++peer) {
        std::ranges::copy(to(rank).first(std::min(to(rank).size(), from(peer).size())), from(peer).begin());
      }
      return;
    }
    try {
      const bool is_short = header.bytes <= kInlineBytes;
      for (int step = 1; step < size; ++step) {
        const int peer = (rank + step) % size;
        session->post(peer, header_tag, pack(header, is_short ? to(peer) : ConstBytes{}));
      }
      for (int step = 1; step < size; ++step) {
        const int peer = (rank + size - step) % size;
        const ConstBytes data = await_header(peer, header);
        std::ranges::copy(data, from(peer).begin());
      }
      if (!is_short) {
        for (int step = 1; step < size; ++step) {
          const int source = (rank + size - step) % size;
          const int target = (rank + step) % size;
          start_pieces(MPI_Irecv, from(source), source);
          start_pieces(MPI_Isend, to(target), target);
        }
        finish_pieces(header);
      }
      note_progress();
    } catch (...) {
      broken = std::current_exception();
      drop_pieces();
      throw;
    }
  }

  /// Returns the data that came with the header.
  ConstBytes await_header(int peer, const Header& mine) {
    MPI_Status status{};
    std::optional<Waiting> waiting;
    for (const Backoff backoff; !session->take(peer, header_tag, inbox, status); backoff.pause()) {
      throw_if_abandoned();
      if (!waiting && backoff.waited() > kNotableWait) {
        waiting.emplace(mine.text());
      }
    }
    if (inbox.empty()) {
      throw PeerFailure("rank " + std::to_string(peer) + " left while others waited for it in " + mine.text());
    }
    Header theirs;
    std::memcpy(&theirs, inbox.data(), sizeof theirs);
    if (theirs != mine) {
      // Both ranks use the same words, so that dt::run prints them once.
      const bool first = rank < peer;
      throw std::logic_error("the ranks disagree: rank " + std::to_string(std::min(rank, peer)) + " called " +
                             (first ? mine : theirs).text() + ", and rank " + std::to_string(std::max(rank, peer)) +
                             " called " + (first ? theirs : mine).text());
    }
    return ConstBytes(inbox).subspan(sizeof theirs);
  }

  template <class Start, class Span>
  void start_pieces(Start start, Span bytes, int peer) {
    for (std::size_t offset = 0; offset < bytes.size(); offset += kPieceBytes) {
      const auto count = static_cast<int>(std::min(kPieceBytes, bytes.size() - offset));
      check_mpi(start(bytes.data() + offset, count, MPI_BYTE, peer, data_tag, session->communicator(),
                      &requests.emplace_back(MPI_REQUEST_NULL)),
                "a transfer between ranks");
    }
  }

  // Data moves only while both ends poll, often in fragments of some KiB, so a sleep after each poll would starve it.
  // MPI does not report fragments, but a poll that copies one takes longer than an idle one. Sleep only after a spell
  // of idle polls, and for longer while no piece finishes.
  void finish_pieces(const Header& header) {
    constexpr auto kBusyPoll = 3us;
    constexpr auto kIdleSpell = 200us;
    constexpr auto kSlowPiece = 100ms; // Past this, long polls more likely mean many requests than many fragments.
    constexpr auto kStalled = 2s;
    finished.resize(requests.size());
    Backoff since_piece;
    Backoff idle;
    std::optional<Waiting> waiting;
    for (std::size_t left = requests.size(); left > 0;) {
      const Backoff poll;
      int count = 0;
      check_mpi(MPI_Testsome(static_cast<int>(requests.size()), requests.data(), &count, finished.data(),
                             MPI_STATUSES_IGNORE),
                "a transfer between ranks");
      if (count > 0) {
        left -= count;
        note_progress();
        since_piece.reset();
        idle.reset();
      } else if (poll.waited() > kBusyPoll && since_piece.waited() < kSlowPiece) {
        idle.reset();
      } else if (idle.waited() > kIdleSpell) {
        // A transfer that still moves is seen through, since MPI would go on using the caller's memory.
        if (since_piece.waited() > kStalled) {
          throw_if_abandoned();
        }
        if (!waiting && since_piece.waited() > kNotableWait) {
          waiting.emplace("the transfer in " + header.text());
        }
        since_piece.sleep();
        idle.reset();
      }
    }
    requests.clear();
  }

  void drop_pieces() noexcept {
    for (MPI_Request& request : requests) {
      if (request != MPI_REQUEST_NULL) {
        session->abandon();
        MPI_Cancel(&request);
        MPI_Request_free(&request);
      }
    }
    requests.clear();
  }

  void all_gather(Call call, std::int32_t argument, Bytes whole) {
    const std::size_t part = part_bytes(whole.size(), size);
    collective(
        {call, argument, part}, [&](int) { return ConstBytes(whole.subspan(rank * part, part)); },
        [&](int peer) { return whole.subspan(peer * part, part); });
  }
};

World::World() : state_(std::make_unique<State>(MpiSession::get())) {}

World::World(std::unique_ptr<State> state) : state_(std::move(state)) {}

World World::rehearsal(int ranks, int local_ranks) {
  if (local_ranks < 1 || local_ranks > ranks) {
    throw std::invalid_argument("a machine cannot have " + std::to_string(local_ranks) + " of " +
                                std::to_string(ranks) + " ranks");
  }
  auto state = std::make_unique<State>(nullptr);
  state->is_rehearsal = true;
  state->size = ranks;
  state->local_ranks.resize(local_ranks);
  std::iota(state->local_ranks.begin(), state->local_ranks.end(), 0);
  return World(std::move(state));
}

World::~World() {
  if (state_->session != nullptr) {
    state_->session->leave(state_->number);
  }
}

int World::number() const {
  return state_->number;
}

bool World::has_peers() const {
  return state_->size > 1 && !state_->is_rehearsal;
}

int World::rank() const {
  return state_->rank;
}

int World::size() const {
  return state_->size;
}

int World::local_rank() const {
  return static_cast<int>(std::ranges::find(local_ranks(), rank()) - local_ranks().begin());
}

int World::local_size() const {
  return static_cast<int>(local_ranks().size());
}

const std::vector<int>& World::local_ranks() const {
  return state_->local_ranks;
}

std::string World::name(const std::vector<int>& ranks) const {
  return state_->session != nullptr ? state_->session->name(ranks) : "rank 0 of " + std::to_string(size());
}

void World::barrier() {
  state_->all_gather(Call::Barrier, 0, {});
}

void World::all_reduce(std::span<double> values, Combine combine) {
  const std::size_t count = values.size();
  std::vector<double> all(count * size());
  std::ranges::copy(values, all.data() + rank() * count);
  state_->all_gather(Call::AllReduce, static_cast<std::int32_t>(combine), std::as_writable_bytes(std::span(all)));
  for (std::size_t i = 0; i < count; ++i) {
    values[i] = all[i];
    for (int r = 1; r < size(); ++r) {
      const double next = all[r * count + i];
      if (combine == Combine::Sum) {
        values[i] += next;
      } else if (next > values[i] || std::isnan(next)) {
        values[i] = next;
      }
    }
  }
}

void World::broadcast(Bytes bytes, int root) {
  check_rank(root, size());
  state_->collective(
      {Call::Broadcast, root, bytes.size()}, [&](int) { return rank() == root ? ConstBytes(bytes) : ConstBytes{}; },
      [&](int peer) { return peer == root ? bytes : Bytes{}; });
}

void World::all_gather(Bytes whole) {
  state_->all_gather(Call::AllGather, 0, whole);
}

void World::exchange(Bytes receive, ConstBytes send) {
  if (receive.size() != send.size()) {
    throw std::invalid_argument("all_to_all sends " + std::to_string(send.size()) + " bytes but receives " +
                                std::to_string(receive.size()));
  }
  const std::size_t part = part_bytes(send.size(), size());
  state_->collective(
      {Call::AllToAll, 0, part}, [&](int peer) { return send.subspan(peer * part, part); },
      [&](int peer) { return receive.subspan(peer * part, part); });
}

std::vector<std::string> World::all_gather_text(std::string_view text) {
  std::vector<std::size_t> lengths(size(), text.size());
  all_gather(std::as_writable_bytes(std::span(lengths)));
  const std::size_t longest = std::ranges::max(lengths);
  std::string all(longest * size(), '\0');
  all.replace(rank() * longest, text.size(), text);
  all_gather(std::as_writable_bytes(std::span(all)));
  std::vector<std::string> texts;
  texts.reserve(lengths.size());
  for (const std::size_t length : lengths) {
    texts.push_back(all.substr(texts.size() * longest, length));
  }
  return texts;
}

void World::agree(Transfer transfer, std::size_t part_bytes) {
  state_->collective(
      {transfer == Transfer::Gather ? Call::SharedGather : Call::SharedExchange, 0, part_bytes},
      [](int) { return ConstBytes{}; }, [](int) { return Bytes{}; });
}

void World::attend() {
  state_->throw_if_abandoned();
  if (state_->session != nullptr) {
    int found = 0;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, state_->data_tag, state_->session->communicator(), &found, MPI_STATUS_IGNORE),
              "MPI_Iprobe");
  }
}

void World::send(int to, std::span<const std::int64_t> words) {
  check_rank(to, size());
  if (to == rank()) {
    state_->to_self.push_back({to, {words.begin(), words.end()}});
  } else if (state_->session != nullptr) {
    const ConstBytes bytes = std::as_bytes(words);
    state_->session->post(to, state_->message_tag, {bytes.begin(), bytes.end()});
  }
}

std::optional<Message> World::poll() {
  if (!state_->to_self.empty()) {
    Message message = std::move(state_->to_self.front());
    state_->to_self.pop_front();
    return message;
  }
  MPI_Status status{};
  if (state_->session == nullptr ||
      !state_->session->take(MPI_ANY_SOURCE, state_->message_tag, state_->inbox, status)) {
    return std::nullopt;
  }
  Message message{status.MPI_SOURCE, std::vector<std::int64_t>(state_->inbox.size() / sizeof(std::int64_t))};
  std::ranges::copy(state_->inbox, std::as_writable_bytes(std::span(message.words)).begin());
  return message;
}

void World::abandon() noexcept {
  state_->abandoned = true;
  if (state_->session != nullptr) {
    state_->session->abandon();
  }
}

bool World::abandoned() const noexcept {
  return state_->abandoned;
}

} // namespace dt::comm
