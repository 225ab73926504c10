# A wheel carries its own OpenBLAS, whose prefixed symbols cannot clash with NumPy's or PyTorch's.
if(SKBUILD AND NOT MOEFUSE_OPENBLAS_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import scipy_openblas32 as blas; print(*blas.__path__)"
    OUTPUT_VARIABLE MOEFUSE_OPENBLAS_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

if(MOEFUSE_OPENBLAS_DIR)
  target_compile_definitions(moefuse PRIVATE MOEFUSE_BUNDLED_OPENBLAS)
  target_include_directories(moefuse SYSTEM PRIVATE ${MOEFUSE_OPENBLAS_DIR}/include)
  target_link_libraries(moefuse PRIVATE ${MOEFUSE_OPENBLAS_DIR}/lib/libscipy_openblas.so)
  file(GLOB openblas_libraries ${MOEFUSE_OPENBLAS_DIR}/lib/*.so*)
  file(GLOB openblas_licence ${MOEFUSE_OPENBLAS_DIR}-*.dist-info/licenses/LICENSE.txt)
  install(FILES ${openblas_libraries} TYPE LIB)
  install(FILES ${openblas_licence} TYPE LIB RENAME libscipy_openblas.LICENSE.txt)
else()
  find_package(BLAS REQUIRED)
  find_path(MOEFUSE_CBLAS_INCLUDE_DIR cblas.h PATH_SUFFIXES openblas REQUIRED)
  target_include_directories(moefuse SYSTEM PRIVATE ${MOEFUSE_CBLAS_INCLUDE_DIR})
  target_link_libraries(moefuse PRIVATE BLAS::BLAS)
endif()
