# Installs the libraries, the headers, the CMake package and the pkg-config files. All of them find each
# other by relative paths, so the prefix can be chosen at install time and moved afterwards.

include(CMakePackageConfigHelpers)
set(hotloop_package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/Hotloop")

file(CREATE_LINK ${hotloop_soname} "${PROJECT_BINARY_DIR}/libhotloop.so" SYMBOLIC)
install(PROGRAMS "${hotloop_library}" "${PROJECT_BINARY_DIR}/libhotloop.so" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
install(FILES "${hotloop_root}/capi/include/hotloop.h" DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY "${hotloop_shim}/include/" DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/hotloop/hppl")
install(TARGETS hotloop_hppl EXPORT HotloopTargets)
install(EXPORT HotloopTargets NAMESPACE Hotloop:: DESTINATION "${hotloop_package_dir}")

configure_package_config_file("${CMAKE_CURRENT_LIST_DIR}/HotloopConfig.cmake.in" HotloopConfig.cmake
  INSTALL_DESTINATION "${hotloop_package_dir}" PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(HotloopConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/HotloopConfig.cmake" "${PROJECT_BINARY_DIR}/HotloopConfigVersion.cmake"
  DESTINATION "${hotloop_package_dir}")

file(RELATIVE_PATH hotloop_lib_to_include "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
foreach(name hotloop hotloop-hppl)
  configure_file("${CMAKE_CURRENT_LIST_DIR}/${name}.pc.in" ${name}.pc @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/${name}.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endforeach()
