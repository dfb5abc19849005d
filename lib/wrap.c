#include "lib/wrap.h"

#include <string.h>

typedef enum { IN_CODE, IN_STRING, IN_COMMENT } Context;

typedef struct {
    const char *at;
    Context context;
} Place;

/* Over what may not be cut: an escape, a comment's mark, a character of several bytes. */
static Place advanced(Place place) {
    const char *at = place.at;
    if (place.context == IN_STRING && *at == '\\')
        return (Place){at + 1 + max64(1, min64(3, (int64_t)strspn(at + 1, "01234567"))), IN_STRING};
    if (place.context != IN_COMMENT && *at == '"')
        return (Place){at + 1, place.context == IN_CODE ? IN_STRING : IN_CODE};
    if (place.context == IN_CODE && !strncmp(at, "/*", 2)) return (Place){at + 2, IN_COMMENT};
    if (place.context == IN_COMMENT && !strncmp(at, "*/", 2)) return (Place){at + 2, IN_CODE};
    while ((*++at & 0xc0) == 0x80) continue;
    return (Place){at, place.context};
}

/* The best place that leaves at most `room` bytes before it, or the first after that. */
static Place find_break(Place start, const char *end, size_t room) {
    Place best = {end, IN_CODE};
    int best_worth = 0;
    for (Place next = advanced(start); next.at < end; next = advanced(next)) {
        size_t used = (size_t)(next.at - start.at);
        if (used > room && best_worth) break;
        bool follows_space = next.at[-1] == ' ' && *next.at != ' ' && start.at + strspn(start.at, " ") < next.at;
        int worth = !follows_space                                         ? next.context != IN_CODE
                    : next.context == IN_CODE && strchr(",;", next.at[-2]) ? 3
                                                                           : 2;
        if (worth > 1 && used < room / 4) worth = 1;
        if (worth && worth >= best_worth) best = next, best_worth = worth;
    }
    return best;
}

void add_wrapped_code(Text *out, const char *code, size_t width) {
    for (const char *end; *code; code = end) {
        end = strchrnul(code, '\n');
        size_t indent = (size_t)min64((int64_t)strspn(code, " ") + 4, (int64_t)width / 2), used = 0;
        Place rest = {code, IN_CODE};
        while (used + (size_t)(end - rest.at) > width && *code != '#') {
            Place cut = find_break(rest, end, width - used - 1);
            if (cut.at == end) break;
            text_append(out, rest.at, (size_t)(cut.at - rest.at) - (cut.context != IN_STRING && cut.at[-1] == ' '));
            text_printf(out, cut.context == IN_STRING ? "\"\n%*s\"" : "\n%*s", (int)indent, "");
            rest = cut, used = indent + 1;
        }
        end += *end == '\n';
        text_append(out, rest.at, (size_t)(end - rest.at));
    }
}
