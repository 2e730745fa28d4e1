// A program that starts and ends MPI itself, and talks over MPI_COMM_WORLD while an engine trains.

#include <dt/engine.h>

#include <mpi.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

namespace {

/// How far the norm that dt finds is from the one that the program's own MPI gives, at worst.
double train() {
  torch::nn::Linear model(torch::nn::LinearOptions(512, 1).bias(false));
  dt::Config config;
  config.set("device", "cpu");
  config.set("zero_stage", "3");
  dt::Engine engine(config);
  dt::Optimizer optimizer = engine.prepare(*model, dt::AdamW{});
  at::manual_seed(engine.rank());
  double worst = 0;
  for (int step = 0; step < 3; ++step) {
    const at::Tensor x = at::randn({512}); // It is the gradient too.
    engine.backward(model(x).sum());
    const at::Tensor sum = x.clone();
    MPI_Allreduce(MPI_IN_PLACE, sum.data_ptr(), 512, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    const double expected = sum.norm().item<double>() / 2;
    worst = std::max(worst, std::abs(optimizer.step().value_or(dt::StepResult()).grad_norm / expected - 1));
  }
  return worst;
}

} // namespace

int main() { // NOLINT(bugprone-exception-escape): that fails the test.
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  // It would catch any message that dt sent over the program's communicator.
  int heard = -1;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&heard, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);

  const double error = train();

  MPI_Send(&rank, 1, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  MPI_Finalize();
  std::cout << "error " << error << ", heard " << heard << '\n';
  return error < 1e-5 && heard == 1 - rank ? 0 : 1;
}
