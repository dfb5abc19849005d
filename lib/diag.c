#include "lib/diag.h"

#include "lib/escape.h"

/* A file may be one long line, so only this many characters on each side of the column are quoted. */
enum { QUOTED_REACH = 100 };

static const char *find_line(Diag *diag, int line) {
    if (!diag->known_line || line < diag->known_line) diag->known_line = 1, diag->known_offset = 0;
    while (diag->known_line < line) {
        const char *end = memchr(diag->source + diag->known_offset, '\n', diag->source_length - diag->known_offset);
        if (!end) return NULL;
        diag->known_offset = (size_t)(end + 1 - diag->source);
        diag->known_line++;
    }
    return diag->source + diag->known_offset;
}

static void quote_line(Diag *diag, Pos pos) {
    const char *at = find_line(diag, pos.line), *end = diag->source + diag->source_length;
    if (!at) return;
    Text *out = &diag->messages;
    int first = pos.column > QUOTED_REACH + 20 ? pos.column - QUOTED_REACH : 1;
    text_add(out, first > 1 ? "  ..." : "  ");
    for (int column = 1; at < end && *at != '\n' && *at != '\r'; column++) {
        if (column > pos.column + QUOTED_REACH) {
            text_add(out, "...");
            break;
        }
        size_t length = utf8_length(at, (size_t)(end - at));
        if (column >= first && length && !is_control(at, length))
            text_append(out, at, length);
        else if (column >= first)
            text_add(out, *at == '\t' ? " " : "?");
        at += length ? length : 1;
    }
    text_printf(out, "\n%*s^\n", (first > 1 ? 5 : 2) + pos.column - first, "");
}

static void __attribute__((format(printf, 4, 0)))
report(Diag *diag, Pos pos, const char *severity, const char *format, va_list args) {
    Text *out = &diag->messages, message = {.arena = out->arena};
    text_vprintf(&message, format, args);
    text_add(out, escape_terminal(out->arena, diag->file ? diag->file : "tcc"));
    if (pos.line) text_printf(out, ":%d:%d", pos.line, pos.column);
    text_printf(out, ": %s: %s\n", severity, escape_terminal(out->arena, text_string(&message)));
    if (pos.line && diag->source) quote_line(diag, pos);
}

#define REPORT(severity)                                                                                               \
    va_list args;                                                                                                      \
    va_start(args, format);                                                                                            \
    report(diag, pos, severity, format, args);                                                                         \
    va_end(args)

bool error_at(Diag *diag, Pos pos, const char *format, ...) {
    if (++diag->errors <= MAX_ERRORS) {
        REPORT("error");
    } else if (diag->errors == MAX_ERRORS + 1) {
        text_printf(&diag->messages, "tcc: stopped after %d errors\n", MAX_ERRORS);
    }
    return false;
}

void warning_at(Diag *diag, Pos pos, const char *format, ...) {
    if (diag_is_full(diag)) return;
    REPORT("warning");
}

void note_at(Diag *diag, Pos pos, const char *format, ...) {
    if (diag_is_full(diag)) return;
    REPORT("note");
}
