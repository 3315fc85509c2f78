/* The source of libraries that consist of a soname and a dependency. See CMakeLists.txt. */
typedef int nothing;
