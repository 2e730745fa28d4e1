#pragma once

// Modelled time, in seconds. Streams, events and the two directions of the link order the work as they do on a GPU. The
// stand-in knows no costs: a dry run tells it what each operator takes, and without one all times stay 0.
namespace dt::stand_in {

/// The moment at which all that has been issued on the stream is done.
[[nodiscard]] double end_of(const void* stream);
[[nodiscard]] double end_of_all();

void hold_stream(const void* stream, double until);
/// Only a thread that launches kernels holds the program up. Others, such as the host's worker, wait beside it.
void hold_host(double until);

} // namespace dt::stand_in
