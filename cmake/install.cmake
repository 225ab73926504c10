include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moefuse)
install(TARGETS moefuse EXPORT moefuse)
install(DIRECTORY include/moefuse TYPE INCLUDE)
# The library has no public dependency, so its exported target is the whole package.
install(EXPORT moefuse NAMESPACE moefuse:: FILE moefuseConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(moefuseConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/moefuseConfigVersion.cmake DESTINATION ${package_dir})
