# Builds the C ABI through cargo, and the HPPL shim on top of it. See docs/runtime.md.

cmake_minimum_required(VERSION 3.21)

get_filename_component(hotloop_root "${CMAKE_CURRENT_LIST_DIR}/.." ABSOLUTE)
file(STRINGS "${hotloop_root}/Cargo.toml" hotloop_version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" hotloop_version "${hotloop_version}")
project(Hotloop VERSION ${hotloop_version} LANGUAGES C CXX)

option(HOTLOOP_BUILD_TESTS "Build the C and C++ tests and examples" OFF)
option(HOTLOOP_INSTALL "Add Hotloop's files to the install step" ON)
set(HOTLOOP_PREBUILT "" CACHE FILEPATH "A libhotloop.so to use, so that cargo is not needed")
set(HOTLOOP_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds")

include(GNUInstallDirs)

# The C ABI. capi/build.rs gives the library this name for the loader.
set(hotloop_soname libhotloop.so.0)
set(hotloop_library "${PROJECT_BINARY_DIR}/${hotloop_soname}")
if(HOTLOOP_PREBUILT)
  set(hotloop_built "${HOTLOOP_PREBUILT}")
  set(hotloop_cargo_command "")
else()
  find_program(HOTLOOP_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
  if(NOT HOTLOOP_CARGO)
    message(FATAL_ERROR "cargo was not found: install Rust, or set HOTLOOP_PREBUILT to a built libhotloop.so")
  endif()
  set(hotloop_built "${HOTLOOP_CARGO_TARGET_DIR}/$<IF:$<CONFIG:Debug>,debug,release>/libhotloop.so")
  set(hotloop_cargo_command
      COMMAND "${HOTLOOP_CARGO}" build --locked --package hotloop-capi
              --profile "$<IF:$<CONFIG:Debug>,dev,release>" --target-dir "${HOTLOOP_CARGO_TARGET_DIR}")
endif()
# Runs in every build: cargo knows best what is out of date.
add_custom_target(hotloop_cargo ALL
  ${hotloop_cargo_command}
  COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${hotloop_built}" "${hotloop_library}"
  BYPRODUCTS "${hotloop_library}"
  WORKING_DIRECTORY "${hotloop_root}"
  USES_TERMINAL VERBATIM)

add_library(Hotloop::hotloop SHARED IMPORTED GLOBAL)
set_target_properties(Hotloop::hotloop PROPERTIES
  IMPORTED_LOCATION "${hotloop_library}"
  IMPORTED_SONAME ${hotloop_soname}
  INTERFACE_INCLUDE_DIRECTORIES "${hotloop_root}/capi/include")
add_dependencies(Hotloop::hotloop hotloop_cargo)

# The shim is static so that it can see the CUDA runtime inside the program, which knows of bad launches.
set(hotloop_shim "${hotloop_root}/capi/hppl")
add_library(hotloop_hppl STATIC
  "${hotloop_shim}/devices.cpp" "${hotloop_shim}/errors.cpp" "${hotloop_shim}/memory.cpp" "${hotloop_shim}/workers.cpp")
add_library(Hotloop::hppl ALIAS hotloop_hppl)
set_target_properties(hotloop_hppl PROPERTIES EXPORT_NAME hppl POSITION_INDEPENDENT_CODE ON)
target_compile_features(hotloop_hppl PUBLIC cxx_std_11)
target_compile_options(hotloop_hppl PRIVATE -Wall -Wextra $<$<CONFIG:>:-O2>)
target_include_directories(hotloop_hppl PUBLIC
  "$<BUILD_INTERFACE:${hotloop_shim}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/hotloop/hppl>")
target_link_libraries(hotloop_hppl PUBLIC Hotloop::hotloop pthread)

if(HOTLOOP_INSTALL)
  include("${CMAKE_CURRENT_LIST_DIR}/install.cmake")
endif()

if(HOTLOOP_BUILD_TESTS)
  enable_testing()
  add_subdirectory("${hotloop_root}/capi/tests" tests)
endif()
