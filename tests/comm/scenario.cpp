// The program that test_processes.py starts. Rank r plays the part named by argument r + 1, or by the last one.

#include <c10/util/Exception.h>
#include <dt/errors.h>
#include <dt/run.h>
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>
#include <thread>

#include "comm/world.h"

namespace {

using namespace std::chrono_literals;
using dt::comm::World;

void say(const std::string& text) {
  std::puts(text.c_str());
  std::fflush(stdout);
}

/// Parts for the body of dt::run.
const std::map<std::string, std::function<void()>> kBodies{
    {"succeed", [] {}},
    {"bad_input", [] { throw dt::InputError("no such column"); }},
    {"other_input", [] { throw dt::InputError("no such file"); }},
    {"late_bad_input",
     [] {
       std::this_thread::sleep_for(500ms);
       throw dt::InputError("no such column");
     }},
    {"bad_input_in_world",
     [] {
       World world;
       world.barrier();
       world.abandon();
       throw dt::InputError("no such column");
     }},
    {"out_of_memory", [] { TORCH_CHECK_WITH(OutOfMemoryError, false, "the GPU is full"); }},
    {"torch_error", [] { TORCH_CHECK(false, "shapes differ"); }},
    {"throw_number", [] { throw 7; }}, // NOLINT(bugprone-std-exception-baseclass)
    {"peer_failure", [] { throw dt::comm::PeerFailure("another rank failed"); }},
    {"fail_in_world",
     [] {
       const World world;
       throw std::runtime_error("the disk is full");
     }},
    {"wait_in_world", [] { World().barrier(); }},
    {"busy", [] { std::this_thread::sleep_for(1h); }},
    {"save_alone",
     [] {
       std::this_thread::sleep_for(4s); // Longer than dt::run waits after a failure.
       say("saved");
     }},
    {"crash", [] { std::_Exit(9); }},
};

int mpi_says(int (*query)(int*)) {
  int flag = 0;
  query(&flag);
  return flag;
}

void host_mpi(int level) {
  int given = 0;
  MPI_Init_thread(nullptr, nullptr, level, &given);
}

/// Whole programs.
const std::map<std::string, std::function<int()>> kPrograms{
    {"report_mpi",
     [] {
       const int status = dt::run([] { World().barrier(); });
       say("size " + std::to_string(World().size()) + " initialized " + std::to_string(mpi_says(MPI_Initialized)));
       return status;
     }},
    {"report_finalize",
     [] {
       std::atexit([] { say("finalized " + std::to_string(mpi_says(MPI_Finalized))); }); // Runs after dt's.
       World().barrier();
       return 0;
     }},
    {"run_twice",
     [] {
       const bool first = World().rank() == 0;
       const int failed = dt::run(kBodies.at(first ? "wait_in_world" : "bad_input"));
       say(std::to_string(failed) + " then " + std::to_string(dt::run(kBodies.at("wait_in_world"))));
       return 0;
     }},
    {"wait_in_second_world",
     [] {
       World().barrier();
       try {
         World().barrier();
       } catch (const dt::comm::PeerFailure& error) {
         say(error.what());
       }
       return 0;
     }},
    {"exit_in_world",
     [] {
       std::atexit([] { say("finalized " + std::to_string(mpi_says(MPI_Finalized))); });
       World world;
       world.barrier();
       std::exit(0);
       return 0;
     }},
    {"abandon_a_wait",
     [] {
       std::atexit([] { say("finalized " + std::to_string(mpi_says(MPI_Finalized))); });
       World mine;
       World theirs;
       World& world = mine.rank() == 0 ? mine : theirs; // So that neither wait can ever end.
       const std::jthread other([&] {
         std::this_thread::sleep_for(100ms);
         world.abandon();
       });
       try {
         std::vector<std::byte> bytes(1 << 20);
         world.all_gather(bytes);
       } catch (const dt::comm::PeerFailure& error) {
         say(error.what());
       }
       std::this_thread::sleep_for(1s);
       return 0;
     }},
    {"own_mpi",
     [] {
       host_mpi(MPI_THREAD_MULTIPLE);
       const int status = dt::run([] { World().barrier(); });
       const World outlives_mpi;
       int sum = 1;
       MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
       MPI_Finalize();
       say("sum " + std::to_string(sum));
       return status;
     }},
    {"own_mpi_single_thread",
     [] {
       host_mpi(MPI_THREAD_SINGLE);
       const int status = dt::run([] {});
       MPI_Finalize();
       return status;
     }},
};

} // namespace

int main(int argc, char** argv) {
  const char* rank = std::getenv("OMPI_COMM_WORLD_RANK");
  const std::string part = argv[std::min(argc - 1, 1 + (rank != nullptr ? std::stoi(rank) : 0))];
  if (kPrograms.contains(part)) {
    return kPrograms.at(part)();
  }
  const int status = dt::run(kBodies.at(part));
  say("status " + std::to_string(status));
  return status;
}
