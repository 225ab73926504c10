# cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=<where moefuse is installed>
cmake_minimum_required(VERSION 4.4)
project(moefuse_example LANGUAGES CXX)

if(NOT TARGET moefuse::moefuse)
  find_package(moefuse 0.6 REQUIRED)
endif()

add_executable(train_step train_step.cpp)
target_compile_features(train_step PRIVATE cxx_std_23)
target_link_libraries(train_step PRIVATE moefuse::moefuse)

# Only to allocate GPU memory: calling moefuse needs no CUDA header or compiler.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(train_step PRIVATE WITH_CUDA)
  target_link_libraries(train_step PRIVATE CUDA::cudart_static)
endif()
