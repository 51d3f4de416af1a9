// Reads what Paddle's library knows of its ops but does not offer to Python.
// probe_pir.py compiles this against the wheel's headers and loads it beside libpaddle.
#include <sstream>

#include "paddle/fluid/ir_adaptor/translator/op_compat_info.h"
#include "paddle/fluid/pir/dialect/operator/utils/op_yaml_info_util.h"

using namespace paddle::dialect;
using OpInfo = std::tuple<std::vector<OpInputInfo>, std::vector<OpAttributeInfo>,
                          std::vector<OpOutputInfo>, OpRunTimeInfo, std::string>;

// Answers are lines of tab-separated fields, valid until the next call.
static std::string answer;

template <typename... Fields>
static void line(const Fields&... fields) {
  std::ostringstream text;
  ((text << fields << '\t'), ...);
  answer += text.str();
  answer.back() = '\n';
}

extern "C" const char* describe_op(OpInfo (*get_op_info)()) {
  answer.clear();
  auto [inputs, attrs, outputs, runtime, name] = get_op_info();
  for (auto& port : inputs) line("input", port.name, port.type_name, port.optional);
  for (auto& port : outputs) line("output", port.name, port.type_name, port.optional);
  for (auto& attr : attrs) line("attr", attr.name, attr.type_name, attr.data_type);
  for (auto& [output, input] : runtime.inplace) line("inplace", output, input);
  line("kernel", runtime.kernel_func);
  return answer.c_str();
}

extern "C" const char* legacy_names() {
  answer.clear();
  auto& names = paddle::translator::OpNameNormalizer::instance();
  for (auto& [legacy, op] : names.GetOpNameMappings()) line("op", legacy, op);
  for (auto& [type, args] : names.GetOpArgNameMappings())
    for (auto& [arg, legacy] : args) line("arg", type, arg, legacy);
  for (auto& [type, attrs] : names.GetOpMutableAttributeInfos())
    for (auto& [attr, ports] : attrs)
      for (auto& port : ports) line("tensor", type, attr, port);
  return answer.c_str();
}
