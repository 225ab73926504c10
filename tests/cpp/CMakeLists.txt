include(FetchContent)
include(GoogleTest)

# Downloaded only if the system has none.
set(INSTALL_GTEST OFF)
FetchContent_Declare(GTest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.18.0
  GIT_SHALLOW ON SYSTEM FIND_PACKAGE_ARGS 1.11 CONFIG)
FetchContent_MakeAvailable(GTest)

add_executable(moefuse_tests
  blocks_test.cpp exchange_test.cpp interface_test.cpp kernel_choice_test.cpp microscale_test.cpp
  portable_box_test.cpp schedule_test.cpp tile_test.cpp weight_locator_test.cpp)
target_include_directories(moefuse_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(moefuse_tests PRIVATE ${MOEFUSE_WARNINGS})
target_link_libraries(moefuse_tests PRIVATE moefuse::moefuse GTest::gmock_main)

find_path(CUTLASS_INCLUDE_DIR cutlass/detail/sm100_blockscaled_layout.hpp
  HINTS ${PROJECT_SOURCE_DIR}/.venv/cutlass/cutlass_library/source/include)
if(CUTLASS_INCLUDE_DIR AND MOEFUSE_CUDA AND CUDAToolkit_FOUND)
  target_sources(moefuse_tests PRIVATE cutlass_layout_test.cpp)
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl)
  target_include_directories(moefuse_tests SYSTEM PRIVATE
    ${CUTLASS_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS} ${cccl})
else()
  message(STATUS "Without CUDA's headers and CUTLASS_INCLUDE_DIR, scales are not checked against CUTLASS")
endif()
gtest_discover_tests(moefuse_tests)

# The header must also be C.
enable_language(C)
add_executable(header_in_c header_in_c.c)
target_compile_options(header_in_c PRIVATE -std=c99 -pedantic ${MOEFUSE_WARNINGS})
target_link_libraries(header_in_c PRIVATE moefuse::moefuse)
add_test(NAME header_in_c COMMAND header_in_c)

# The example, built as a user would: against an installed package.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME installed_example COMMAND ${CMAKE_CTEST_COMMAND}
  --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp ${CMAKE_CURRENT_BINARY_DIR}/example
  --build-generator ${CMAKE_GENERATOR} --build-options -DCMAKE_PREFIX_PATH=${prefix}
  --test-command train_step)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(installed_example PROPERTIES FIXTURES_REQUIRED installed)
