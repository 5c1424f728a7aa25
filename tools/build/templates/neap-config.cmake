# Defines neap::neap. A program that includes neap.hpp must also ask for C++20.
if(NOT TARGET neap::neap)
  # The real path, since /lib may be a link to /usr/lib.
  get_filename_component(_neap_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
  get_filename_component(_neap_prefix "${_neap_prefix}/../../.." ABSOLUTE)
  add_library(neap::neap SHARED IMPORTED)
  set_target_properties(neap::neap PROPERTIES
    IMPORTED_LOCATION "${_neap_prefix}/lib/libneap.so.1"
    IMPORTED_SONAME libneap.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_neap_prefix}/include")
  unset(_neap_prefix)
endif()
