// Keeps a C++ compiler, or once compiled libstdc++, busy for a while.
#include <iostream>
#include <map>
#include <regex>
#include <sstream>

int main() {
  std::map<std::string, int> seen;
  const std::regex round("[0-9]*000");
  for (int i = 0; i < 600000; i++) {
    std::ostringstream text;
    text << i * 7919L % 100003;
    seen[text.str()] += i % 1000 == 0 && std::regex_match(text.str(), round);
  }
  std::cout << seen.size() << '\n';
}
