# The C and C++ tests. They run on two CPU devices, and with HOTLOOP_TEST_GPU on the first GPU as well.

option(HOTLOOP_TEST_GPU "Also test on cuda:0, which needs nvcc" OFF)

add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Werror>")
add_executable(abi abi.c)
target_link_libraries(abi PRIVATE Hotloop::hotloop pthread)
add_executable(tensors tensors.c)
target_link_libraries(tensors PRIVATE Hotloop::hotloop m)
add_executable(trainer "${hotloop_root}/examples/trainer.c")
target_link_libraries(trainer PRIVATE Hotloop::hotloop)
set(digits "${hotloop_root}/src/data/digits")
add_executable(hppl hppl.cpp)
add_executable(hppl_workers "${hotloop_root}/examples/hppl_workers.cpp")
foreach(program hppl hppl_workers)
  target_link_libraries(${program} PRIVATE Hotloop::hppl)
endforeach()

function(add_tests_on name table)
  add_test(NAME ${name}.abi COMMAND abi)
  add_test(NAME ${name}.example COMMAND hppl_workers)
  add_test(NAME ${name}.tensors COMMAND tensors)
  add_test(NAME ${name}.trainer COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/trainer.sh" "${digits}" $<TARGET_FILE:trainer>)
  set(tests ${name}.abi ${name}.example ${name}.tensors ${name}.trainer)
  foreach(program starting restarting sleeping workers copies ordering events random threads errors aborting exiting profiling)
    add_test(NAME ${name}.hppl.${program} COMMAND hppl ${program})
    list(APPEND tests ${name}.hppl.${program})
  endforeach()
  set_tests_properties(${tests} PROPERTIES ENVIRONMENT "HOTLOOP_DEVICES=${table}" TIMEOUT 120)
  set_tests_properties(${name}.hppl.starting PROPERTIES PASS_REGULAR_EXPRESSION "device 1 is listed twice.*finished")
  # The first cause under the table.
  set_tests_properties(${name}.hppl.profiling PROPERTIES PASS_REGULAR_EXPRESSION "cause\n[^\n]*the sync flag\n.*finished")
  set_tests_properties(${name}.hppl.aborting PROPERTIES
    PASS_REGULAR_EXPRESSION "hl_set_device: device 7 has not been started\naborted")
endfunction()

add_tests_on(cpu cpu,cpu)

find_program(HOTLOOP_VALGRIND valgrind)
if(HOTLOOP_VALGRIND)
  # The second run resumes from the first.
  set(checked "'${HOTLOOP_VALGRIND}' -q --error-exitcode=9 --leak-check=full '$<TARGET_FILE:trainer>' '${digits}' checked")
  add_test(NAME cpu.valgrind COMMAND sh -c "rm -rf checked && ${checked} 2 && ${checked} 4")
  set_tests_properties(cpu.valgrind PROPERTIES ENVIRONMENT HOTLOOP_DEVICES=cpu)
endif()

if(HOTLOOP_TEST_GPU)
  add_tests_on(cuda cuda:0,cuda:0)
  enable_language(CUDA)
  add_executable(kernels kernels.cu)
  target_link_libraries(kernels PRIVATE Hotloop::hppl)
  add_test(NAME cuda.kernels COMMAND kernels)
endif()

add_test(NAME package COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/package.sh" "${PROJECT_BINARY_DIR}")
