#include "lib/diag.h"

#include "lib/escape.h"

/* A file may be one long line, so only this many characters on each side of the column are quoted. */
enum { QUOTED_REACH = 100, LONG_LINE = 1000 };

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

static void quote_line(Diag *diag, Pos pos, Text *out) {
    const char *at = find_line(diag, pos.line), *end = diag->source + diag->source_length;
    if (!at) return;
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

int diag_add_origin(Diag *diag, Origin origin) {
    if (origin.source == diag) origin.source = NULL;
    vec_push(diag->messages.arena, &diag->origins, origin);
    return diag->origins.count;
}

static const Origin *origin_of(const Diag *diag, Pos pos) {
    return pos.origin && pos.origin <= diag->origins.count ? &diag->origins.items[pos.origin - 1] : NULL;
}

Diag *diag_source(Diag *diag, Pos pos) {
    const Origin *origin = origin_of(diag, pos);
    return origin && origin->source ? origin->source : diag;
}

const char *diag_text_at(Diag *diag, Pos pos, size_t *length) {
    Diag *source = diag_source(diag, pos);
    const char *at = pos.line && source->source && pos.column < LONG_LINE ? find_line(source, pos.line) : NULL;
    if (!at) return NULL;
    const char *end = source->source + source->source_length;
    for (int column = 1; at < end && (column < pos.column || (*at & 0xc0) == 0x80); at++)
        column += (*at & 0xc0) != 0x80;
    *length = (size_t)(end - at);
    return at;
}

static void add_line(Diag *diag, Pos pos, const char *severity, const char *message) {
    Text *out = &diag->messages;
    const char *file = diag_file(diag, pos);
    text_add(out, escape_terminal(out->arena, file ? file : "tcc"));
    if (pos.line) text_printf(out, ":%d:%d", pos.line, pos.column);
    text_printf(out, ": %s: %s\n", severity, escape_terminal(out->arena, message));
    if (pos.line && diag_source(diag, pos)->source) quote_line(diag_source(diag, pos), pos, out);
}

static void __attribute__((format(printf, 4, 0)))
report(Diag *diag, Pos pos, const char *severity, const char *format, va_list args) {
    Text message = {.arena = diag->messages.arena};
    text_vprintf(&message, format, args);
    add_line(diag, pos, severity, text_string(&message));
    if (!strcmp(severity, "note")) return;
    for (const Origin *origin = origin_of(diag, pos); origin && origin->note; origin = origin_of(diag, origin->via))
        add_line(diag, origin->via, "note", origin->note);
}

#define REPORT(severity)                                                                                               \
    va_list args;                                                                                                      \
    va_start(args, format);                                                                                            \
    report(diag, pos, severity, format, args);                                                                         \
    va_end(args)

static bool is_repetition(Diag *diag, Pos pos) {
    diag->is_muted = false;
    FOR_EACH_OF (old, diag->reported, diag->reported_count)
        diag->is_muted |= old->line == pos.line && old->column == pos.column && old->origin != pos.origin &&
                          diag_source(diag, *old) == diag_source(diag, pos);
    if (!diag->is_muted && pos.origin && diag->reported_count < COUNT(diag->reported))
        diag->reported[diag->reported_count++] = pos;
    return diag->is_muted;
}

bool error_at(Diag *diag, Pos pos, const char *format, ...) {
    if (!diag->errors) diag->reported_count = 0; /* no warning may hide the first error */
    if (is_repetition(diag, pos)) return false;
    if (++diag->errors <= MAX_ERRORS) {
        REPORT("error");
    } else if (diag->errors == MAX_ERRORS + 1) {
        text_printf(&diag->messages, "tcc: stopped after %d errors\n", MAX_ERRORS);
    }
    return false;
}

void warning_at(Diag *diag, Pos pos, const char *format, ...) {
    if (diag_is_full(diag) || is_repetition(diag, pos)) return;
    if (++diag->warnings <= MAX_ERRORS) {
        REPORT("warning");
    } else if (diag->warnings == MAX_ERRORS + 1) {
        text_printf(&diag->messages, "tcc: stopped after %d warnings\n", MAX_ERRORS);
    }
    diag->is_muted = diag->warnings > MAX_ERRORS;
}

void note_at(Diag *diag, Pos pos, const char *format, ...) {
    if (diag_is_full(diag) || diag->is_muted) return;
    REPORT("note");
}
