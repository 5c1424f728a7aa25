"""clang-tidy as an aspect: one action per translation unit, so that runs are parallel and cached."""

def _files(ctx, attribute, extensions):
    files = getattr(ctx.rule.files, attribute, [])
    ours = [file for file in files if file.is_source or file.basename.endswith("_unit.cc")]
    return [file for file in ours if file.extension in extensions]

def _flags(ctx, context):
    flags = ctx.actions.args()
    flags.add_all(getattr(ctx.rule.attr, "copts", []))
    flags.add("-Wno-unknown-warning-option")

    # Clang reports what libstdc++ 12 uses inside std::stable_sort. GCC still checks our own code.
    flags.add("-Wno-deprecated-declarations")
    flags.add_all(context.defines, format_each = "-D%s")
    flags.add_all(context.local_defines, format_each = "-D%s")
    flags.add_all(context.includes, before_each = "-I")
    flags.add_all(context.quote_includes, before_each = "-iquote")
    flags.add_all(context.system_includes, before_each = "-isystem")
    return flags

def _language(ctx, file):
    if file.extension == "c":
        return ctx.fragments.cpp.conlyopts

    # Checked alone, a header has no users for what it defines.
    alone = [] if file.extension == "cc" else ["-Wno-unused-const-variable", "-Wno-unused-function"]
    return ["-xc++"] + alone + ctx.fragments.cpp.cxxopts

def _tidy_impl(target, ctx):
    if CcInfo not in target or target.label.workspace_name:
        return []
    context = target[CcInfo].compilation_context

    # A header is checked with each source that includes it, and alone if its target has none.
    files = _files(ctx, "srcs", ["c", "cc"]) or _files(ctx, "hdrs", ["h", "hpp"])
    hidden = getattr(ctx.rule.attr, "implementation_deps", [])
    headers = [context.headers] + [dep[CcInfo].compilation_context.headers for dep in hidden]
    stamps = []
    for file in files:
        stamp = ctx.actions.declare_file("_tidy/{}/{}.ok".format(target.label.name, file.path))
        ctx.actions.run_shell(
            # A clean run still prints how many findings it hid in system headers.
            command = 'clang-tidy-22 "${@:2}" >"$1" 2>&1 || { cat "$1"; exit 1; }',
            arguments = [
                stamp.path,
                "--quiet",
                "--config-file=" + ctx.file._config.path,
                file.path,
                "--",
                _flags(ctx, context),
            ] + _language(ctx, file),
            inputs = depset([file, ctx.file._config], transitive = headers),
            outputs = [stamp],
            mnemonic = "ClangTidy",
            progress_message = "Linting " + file.short_path,
            use_default_shell_env = True,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(tidy = depset(stamps))]

tidy = aspect(
    implementation = _tidy_impl,
    attrs = {"_config": attr.label(default = "//:.clang-tidy", allow_single_file = True)},
    fragments = ["cpp"],
)
