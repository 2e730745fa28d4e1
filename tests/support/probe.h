// The other end of probe.py: a program that runs parts of dt for the Python tests.

#pragma once

#include <nlohmann/json.hpp>

#include <iostream>
#include <map>
#include <string>

#include "dt/errors.h"

namespace dt::testing {

using Commands = std::map<std::string, nlohmann::json (*)(const nlohmann::json& request)>;

/// Answers each line of standard input, a JSON request, with one line. `errors` treats a reply that is not UTF-8.
inline void serve(const Commands& commands,
                  nlohmann::json::error_handler_t errors = nlohmann::json::error_handler_t::strict) {
  for (std::string line; std::getline(std::cin, line);) {
    nlohmann::json reply;
    try {
      const auto request = nlohmann::json::parse(line);
      reply = {{"result", commands.at(request.at("command"))(request)}};
    } catch (const InputError& error) {
      reply = {{"input_error", error.what()}};
    } catch (const std::exception& error) {
      reply = {{"failure", error.what()}};
    }
    std::cout << reply.dump(-1, ' ', /*ensure_ascii=*/false, errors) << '\n' << std::flush;
  }
}

} // namespace dt::testing
