// A command line of `--name value` pairs.
#pragma once
#include "check.cuh"

#include <map>

class Options {
  public:
    Options(int argc, char **argv) {
        for (int i = 1; i < argc; i += 2) given_[argv[i]] = i + 1 < argc ? argv[i + 1] : "";
    }

    // One of `choices`. The first is the default.
    std::string choice(const std::string &name, std::initializer_list<std::string> choices) {
        std::string value = take(name, *choices.begin()), accepted;
        for (const std::string &one : choices) accepted += (accepted.empty() ? "" : "|") + one;
        usage_ += " [" + name + " " + accepted + "]";
        for (const std::string &one : choices) {
            if (one == value) return value;
        }
        fail(name, "it accepts " + accepted);
    }

    uint32_t iterations(uint32_t usual) {
        std::string value = take("--iterations", std::to_string(usual));
        usage_ += " [--iterations N]";
        char *end;
        long number = std::strtol(value.c_str(), &end, 10);
        if (*end != 0 || number < 2 || number > 1'000'000) fail("--iterations", "it accepts 2 to 1000000");
        return number;
    }

    void refuse_the_rest() const {
        if (!given_.empty()) fail(given_.begin()->first, "the options are" + usage_);
    }

  private:
    std::string take(const std::string &name, const std::string &usual) {
        auto found = given_.extract(name);
        return found ? found.mapped() : usual;
    }

    std::map<std::string, std::string> given_;
    std::string usage_;
};
