# The native part of the Python package. Its Python symbols stay undefined until it is loaded.
add_library(moefuse_python MODULE src/python/pack.cpp)
target_include_directories(moefuse_python PRIVATE include src)
target_compile_options(moefuse_python PRIVATE ${MOEFUSE_WARNINGS})
set_target_properties(moefuse_python PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS moefuse_python DESTINATION ${CMAKE_INSTALL_LIBDIR})
