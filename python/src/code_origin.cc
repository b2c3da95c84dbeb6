// Decides whose code a frame runs, by its file's name and its module's globals. The GIL guards the
// folder of the standard library.

#include "code_origin.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "texts.h"

namespace plait::python {
namespace {

// PyTorch wraps some functions in decorators of the last.
constexpr std::array<std::string_view, 3> kFrameworks = {"torch", "plait", "typing_extensions"};
// How prompts, notebooks and `python -c` name the user's code. Other names in angle brackets are of
// frozen or generated code.
constexpr std::array<std::string_view, 9> kInteractiveNames = {
    "<string>",        "<stdin", "<console>", "<input>",  "<python-input-",
    "<ipython-input-", "<cell",  "<command-", "<doctest "};

// With a final slash, or empty if unknown. It is never destroyed, since threads may outlive main().
std::string& standard_library() {
  static auto* const folder = new std::string();
  return *folder;
}

bool has_part(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// With a final slash. Empty if `file` names no folder.
std::string_view folder_of(std::string_view file) { return file.substr(0, file.rfind('/') + 1); }

// Empty unless the variable is a `str`.
std::string global_text(PyObject* globals, const char* name) {
  std::string text;
  PyObject* const value = PyDict_GetItemString(globals, name);
  if (value != nullptr && PyUnicode_Check(value) != 0) append_utf8(text, value);
  return text;
}

// A module that runs by `python -m` is named "__main__", but knows its package.
bool is_in_framework(PyObject* globals) {
  return std::ranges::any_of(std::array{"__name__", "__package__"}, [&](const char* variable) {
    const std::string name = global_text(globals, variable);
    return std::ranges::count(kFrameworks, name.substr(0, name.find('.'))) != 0;
  });
}

// multiprocessing starts a process by `python -c`, with code that imports its entry point.
bool starts_multiprocessing(PyObject* globals) {
  return std::ranges::any_of(std::array{"spawn_main", "main"}, [&](const char* variable) {
    PyObject* const entry = PyDict_GetItemString(globals, variable);
    return entry != nullptr && PyFunction_Check(entry) &&
           global_text(PyFunction_GetGlobals(entry), "__package__") == "multiprocessing";
  });
}

CodeOrigin origin_of_file(std::string_view file) {
  if (has_part(file, "/site-packages/") || has_part(file, "/dist-packages/")) {
    return CodeOrigin::installed;
  }
  if (!standard_library().empty() && file.starts_with(standard_library())) {
    return CodeOrigin::framework;
  }
  // The script by which pip starts an installed program, such as bin/pytest.
  const bool is_command = folder_of(file).ends_with("/bin/") && !file.ends_with(".py");
  return is_command ? CodeOrigin::installed : CodeOrigin::user;
}

}  // namespace

void locate_standard_library() {
  PyObject* const module = PyImport_ImportModule("os");
  if (module == nullptr) return PyErr_Clear();
  standard_library() = folder_of(global_text(PyModule_GetDict(module), "__file__"));
  Py_DECREF(module);
}

CodeOrigin origin_of(const Frame& frame) {
  // This also covers the modules in Inductor's cache, which are named as PyTorch's own.
  if (is_in_framework(frame.globals)) return CodeOrigin::framework;
  std::string file;
  append_utf8(file, frame.code->co_filename);
  if (!file.starts_with('<')) return origin_of_file(file);
  const auto names_file = [&](std::string_view name) { return file.starts_with(name); };
  // Libraries compile "<string>" too, and usually run it in the globals of one of their modules.
  const bool is_users =
      std::ranges::any_of(kInteractiveNames, names_file) &&
      origin_of_file(global_text(frame.globals, "__file__")) == CodeOrigin::user &&
      !starts_multiprocessing(frame.globals);
  return is_users ? CodeOrigin::user : CodeOrigin::framework;
}

}  // namespace plait::python
