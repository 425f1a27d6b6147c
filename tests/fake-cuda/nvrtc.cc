// A fake NVRTC. Its "cubin" is a shared object for this CPU, which the fake driver runs.

#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

namespace fs = std::filesystem;

namespace {

constexpr int kSuccess = 0, kCompilationError = 6;
constexpr int kArchitectures[] = {80, 86, 87, 89, 90, 100, 103, 107, 110, 120, 121};

constexpr char kFlags[] =
    " -std=c++17 -O1 -w -pipe -march=native -ffp-contract=off -fno-strict-aliasing -fno-math-errno"
    " -fno-exceptions -fno-rtti -fno-asynchronous-unwind-tables -fvisibility-inlines-hidden"
    " -fno-gnu-unique -fsanitize=alignment,bounds -fno-sanitize-recover=all -fmax-errors=5"
    " -shared -fPIC -fno-semantic-interposition -nostdinc -nostdlib -I. -I'" SOURCE_FOLDER
    "'"
    " -include prelude.h";

struct Program {
  std::string name, log, object;
  std::map<std::string, std::string> files;
};

std::string variable(const char* name, const char* otherwise) {
  return getenv(name) ? getenv(name) : otherwise;
}

std::string read(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

// The name of the `__global__` function: the word before the last bracket of its declaration.
std::string entry_name(const Program& program) {
  for (const auto& [name, text] : program.files) {
    size_t start = text.find("extern \"C\" __global__");
    if (start == text.npos) continue;
    size_t end = text.rfind('(', text.find('{', start));
    start = text.find_last_of(" \n)", end) + 1;
    return text.substr(start, end - start);
  }
  return "no_global_function";
}

int size(const std::string& bytes, size_t* out) { return *out = bytes.size(), kSuccess; }
int copy(const std::string& bytes, char* out) { return bytes.copy(out, bytes.size()), kSuccess; }

}  // namespace

extern "C" {

// No real NVRTC has the default version, so the cubin cache tells their entries apart.
int nvrtcVersion(int* major, int* minor) {
  return sscanf(variable("FAKE_NVRTC_VERSION", "13.99").c_str(), "%d.%d", major, minor), kSuccess;
}

int nvrtcGetNumSupportedArchs(int* count) {
  int newest = std::stoi(variable("FAKE_NVRTC_NEWEST", "121"));
  *count = std::upper_bound(kArchitectures, std::end(kArchitectures), newest) - kArchitectures;
  return kSuccess;
}

int nvrtcGetSupportedArchs(int* architectures) {
  int count;
  nvrtcGetNumSupportedArchs(&count);
  return std::copy_n(kArchitectures, count, architectures), kSuccess;
}

int nvrtcCreateProgram(Program** out, const char* source, const char* name, int headers,
                       const char* const* texts, const char* const* names) {
  Program* program = *out = new Program{name, "", "", {{name, source}}};
  for (int i = 0; i < headers; ++i) {
    bool is_ptx = fs::path(names[i]).filename() == "ptx.cuh";
    program->files[names[i]] = is_ptx ? read(SOURCE_FOLDER "/ptx.cuh") : texts[i];
  }
  return kSuccess;
}

int nvrtcCompileProgram(Program* program, int count, const char* const* options) {
  int sm = 0;
  for (int i = 0; i < count; ++i) {
    sscanf(options[i], "--gpu-architecture=sm_%d", &sm);
    // Like PTX, this runs on any later GPU, which the driver reads from the sign.
    if (sscanf(options[i], "--gpu-architecture=compute_%d", &sm)) sm = -sm;
  }
  std::string folder = BUILD_FOLDER "/compile-XXXXXX";
  if (!mkdtemp(folder.data())) return program->log = strerror(errno), kCompilationError;
  program->files[program->name] += "\nSIMT_EXPORT(" + entry_name(*program) + ")\n";
  for (const auto& [name, text] : program->files) {
    fs::create_directories((fs::path(folder) / name).parent_path());
    std::ofstream(fs::path(folder) / name) << text;
  }
  std::string command = "cd '" + folder + "' && " + variable("CXX", "g++") + kFlags +
                        " -DSIMT_SM=" + std::to_string(sm) + " " +
                        variable("FAKE_NVRTC_FLAGS", "") + " -x c++ " + program->name +
                        " -x none '" BUILD_FOLDER "/libcuda.so.1' -o kernel.so >log 2>&1";
  int status = system(command.c_str());
  program->log = read(folder + "/log") + '\0';
  program->object = read(folder + "/kernel.so");
  fs::remove_all(folder);
  return status == 0 ? kSuccess : kCompilationError;
}

int nvrtcDestroyProgram(Program** program) { return delete *program, kSuccess; }
int nvrtcGetProgramLogSize(Program* program, size_t* out) { return size(program->log, out); }
int nvrtcGetProgramLog(Program* program, char* out) { return copy(program->log, out); }
int nvrtcGetCUBINSize(Program* program, size_t* out) { return size(program->object, out); }
int nvrtcGetCUBIN(Program* program, char* out) { return copy(program->object, out); }
int nvrtcGetPTXSize(Program*, size_t* out) { return size("", out); }
int nvrtcGetPTX(Program*, char*) { return kSuccess; }

}  // extern "C"
