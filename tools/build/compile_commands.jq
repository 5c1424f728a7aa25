# Turns Bazel's actions into a compilation database. $units has the #include lines of each
# generated unit, and $files names every source file and header.

def lines: split("\n") | map(select(. != ""));

# Keeps what bears on parsing. The public headers are found in place, not through Bazel's links.
def flags:
  . as $all
  | [$all[0], "-Iinclude"] + [
      range(1; length) as $i
      | $all[$i]
      | select(test("^-(std=|[DUIOm]|W[^l]|iquote$|isystem$|pthread)")
               or ($all[$i - 1] | test("^-(iquote|isystem)$")))
      | select(test("^-Werror$|^-I.*_virtual_includes") | not)
    ] + ["-Wno-unknown-warning-option"];

def shared_depth($a; $b):
  [$a, $b | split("/")] | transpose | map(.[0] == .[1]) + [false] | index(false);

($units | lines | map(capture("^bazel-bin/(?<unit>[^:]*):#include \"(?<file>[^\"]*)"))) as $members
| [
    .actions[].arguments
    | flags as $flags
    | .[index("-c") + 1] as $source
    | if $source | endswith("_unit.cc") then
        # As in the build, a file sees those that come before it in its unit.
        [$members[] | select(.unit as $unit | $source | endswith("/bin/" + $unit)).file] as $unit
        | range($unit | length) as $i
        | {file: $unit[$i], flags: $flags, extra: [$unit[:$i][] | "-include", .]}
      else
        {file: $source, flags: $flags, extra: []}
      end
  ]
| unique_by(.file)
| map(select(.file | endswith(".cc"))) as $cpp
# A header, or a file that no target builds here, takes the flags of its nearest neighbour.
| . + [
    (($files | lines) - map(.file))[] as $file
    | $cpp
    | max_by(shared_depth(.file; $file))
    | {file: $file, flags, extra: [if $file | endswith(".cc") then "-xc++" else "-xc++-header" end]}
  ]
| map({directory: $directory, file, arguments: (.flags + .extra + ["-c", .file])})
