#include "codegen/tuning.h"

#include "lib/document.h"
#include "lib/escape.h"

#include <stdio.h>
#include <stdlib.h>

static Knob *knob_for(Tuning *tuning, const char *key) {
    int *index = map_slot_string(&tuning->keys, key);
    if (*index == MAP_ABSENT) {
        *index = tuning->knobs.count;
        vec_push(tuning->keys.arena, &tuning->knobs, (Knob){.key = arena_strdup(tuning->keys.arena, key)});
    }
    return &tuning->knobs.items[*index];
}

static bool is_allowed(const Knob *knob) {
    size_t length = knob->choice ? strlen(knob->choice) : 0;
    for (const char *word = knob->options; word && *word; word += strcspn(word, " "), word += *word == ' ')
        if (length && strcspn(word, " ") == length && !strncmp(word, knob->choice, length)) return true;
    return false;
}

static const char *__attribute__((format(printf, 4, 0)))
ask(Tuning *tuning, const char *usual, const char *options, const char *format, va_list args) {
    char key[512];
    vsnprintf(key, sizeof key, format, args);
    Knob *knob = knob_for(tuning, key);
    if (!knob->options)
        knob->options = arena_strdup(tuning->keys.arena, options),
        knob->usual = arena_strdup(tuning->keys.arena, usual);
    return is_allowed(knob) ? knob->choice : usual;
}

const char *tuned(Tuning *tuning, const char *usual, const char *options, const char *key, ...) {
    va_list args;
    va_start(args, key);
    const char *choice = tuning ? ask(tuning, usual, options, key, args) : usual;
    va_end(args);
    return choice;
}

int tuned_number(Tuning *tuning, int usual, const char *options, const char *key, ...) {
    if (!tuning) return usual;
    char digits[16];
    snprintf(digits, sizeof digits, "%d", usual);
    va_list args;
    va_start(args, key);
    const char *choice = ask(tuning, digits, options, key, args);
    va_end(args);
    return (int)strtol(choice, NULL, 10);
}

bool read_tuning(const char *path, const Target *target, Tuning *tuning, Diag *diag) {
    const Doc *root = load_document(tuning->keys.arena, path, diag);
    if (!root) return false;
    bool is_map = root->kind == DOC_MAP;
    const Doc *name = is_map ? doc_get(root, "target") : NULL, *version = is_map ? doc_get(root, "cublaslt") : NULL;
    const Doc *choices = is_map ? doc_get(root, "choices") : NULL;
    if (!name || !name->text || !version || version->kind != DOC_INTEGER || !choices || choices->kind != DOC_MAP)
        return error_at(diag, root->pos, "a tuning file has 'target', 'cublaslt' and 'choices'; tcc tune writes one");
    if (strcmp(name->text, target->name) != 0) {
        warning_at(diag, name->pos, "ignored: this was tuned for %s, and the target is %s", name->text, target->name);
        return true;
    }
    tuning->cublas_version = min64(max64(version->integer, 0), INT32_MAX);
    for (int i = 0; i < choices->count; i++) {
        Knob *knob = knob_for(tuning, doc_key(choices, i)->text);
        knob->choice = doc_value(choices, i)->text ? doc_value(choices, i)->text : "";
        knob->pos = doc_key(choices, i)->pos;
    }
    return true;
}

void warn_of_unused(const Tuning *tuning, Diag *diag) {
    FOR_EACH (knob, tuning->knobs) {
        if (!knob->options)
            warning_at(diag, knob->pos, "ignored: the plan has no such work; tune again after a change of shape");
        else if (knob->choice && !is_allowed(knob))
            warning_at(diag, knob->pos, "ignored: the choices here are %s", knob->options);
    }
}

void print_tuning(Text *out, const Tuning *tuning, const Target *target, const char *comment) {
    text_printf(out, "# %s\ntarget: %s\ncublaslt: %lld\nchoices: {\n", comment, escape_json(out->arena, target->name),
                (long long)tuning->cublas_version);
    FOR_EACH (knob, tuning->knobs) {
        if (is_allowed(knob))
            text_printf(out, "  %s: %s, # the model chose %s\n", escape_json(out->arena, knob->key), knob->choice,
                        knob->usual);
    }
    text_add(out, "}\n");
}
