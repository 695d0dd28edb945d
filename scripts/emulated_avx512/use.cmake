# Builds the avx512vnni kernel set for any x86-64 CPU, and has the module choose it.
function(emulate_avx512)
  target_include_directories(avx512vnni BEFORE PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  target_compile_options(avx512vnni PRIVATE -mno-avx -Wno-psabi)
  foreach(untested portable avx2)  # only there to be linked, so built the quickest way
    target_compile_options(${untested} PRIVATE -O0 -fno-sanitize=all)
  endforeach()
  set_source_files_properties(dispatch.cpp PROPERTIES
    COMPILE_OPTIONS "-D__builtin_cpu_supports(feature)=true")
endfunction()

cmake_language(DEFER CALL emulate_avx512)
