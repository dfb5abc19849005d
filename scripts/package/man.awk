# Makes the manual page from `tcc --help`, so that the two cannot differ.
function escaped(text) { gsub(/-/, "\\-", text); return text }

NR == 1 {
    printf ".TH %s 1 \"\" \"tcc %s\"\n.SH NAME\n%s \\- a tensor compiler\n.SH DESCRIPTION\n%s\n", toupper(name), version, name, $0
    next
}
/^[A-Z].*:$/ { sub(/:$/, ""); print ".SH " toupper($0); next }
/^   / { sub(/^ +/, ""); print escaped($0); next }
/^  / {
    count = split(substr($0, 3), parts, /  +/)
    sub(/^tcc/, name, parts[1])
    print ".TP\n.B " escaped(parts[1])
    if (count > 1) print escaped(parts[2])
}
END {
    print ".SH EXIT STATUS\n0 on success, 1 for bad input or a failed check or diff, 2 for bad usage."
}
