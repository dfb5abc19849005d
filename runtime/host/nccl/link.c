/* Ranks in several processes of one machine and user. Each pair has a Unix socket, named after the ncclUniqueId. A post
 * travels as one packet, and its data as a memory file passed with it, so a sender need not wait for its peer. */
#include "runtime/host/nccl/comm.h"

#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { NOT_YET = -1, ENDED = -2 };

typedef struct {
    uint64_t clique_key;
    twin_call call;
    size_t bytes;
} packet;

/* A post stays here until this process has made its communicator and asks. */
typedef struct {
    uint64_t clique_key;
    twin_post *post;
} arrival;

struct twin_links {
    uint64_t key;
    int references, rank, size, listener, connected;
    TWIN_LIST(arrival) inbox;
    int sockets[];
};

static struct sockaddr_un address_of(uint64_t key, int rank) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "tcc-twin-%016llx-%d", (unsigned long long)key, rank);
    return address;
}

static int new_socket(int flags) { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0); }

struct twin_links *twin_open_links(uint64_t key, int rank, int size) {
    struct sockaddr_un address = address_of(key, rank);
    int listener = new_socket(SOCK_NONBLOCK);
    if (listener < 0) return NULL;
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, size)) {
        close(listener);
        return NULL;
    }
    struct twin_links *links = twin_zeroed(sizeof *links + sizeof(int) * (size_t)size);
    *links = (struct twin_links){.key = key, .references = 1, .rank = rank, .size = size, .listener = listener};
    for (int peer = 0; peer < size; peer++) links->sockets[peer] = NOT_YET;
    return links;
}

struct twin_links *twin_share_links(struct twin_links *links) {
    if (links) links->references++;
    return links;
}

void twin_free_received(twin_post *post) {
    if (post->mapped_bytes) munmap((void *)post->call.from, post->mapped_bytes);
    free(post);
}

void twin_close_links(struct twin_links *links) {
    if (!links || --links->references) return;
    for (int peer = 0; peer < links->size; peer++)
        if (links->sockets[peer] >= 0) close(links->sockets[peer]);
    for (int i = 0; i < links->inbox.count; i++) twin_free_received(links->inbox.items[i].post);
    close(links->listener);
    free(links->inbox.items);
    free(links);
}

static bool is_same_user(int socket) {
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    return !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) && peer.uid == geteuid();
}

static void keep_if(bool good, struct twin_links *links, int peer, int socket) {
    if (good) {
        links->sockets[peer] = socket;
        links->connected++;
    } else if (socket >= 0) {
        close(socket);
    }
}

/* The higher rank calls, and says who it is. */
bool twin_links_are_up(struct twin_links *links) {
    if (links->connected == links->size - 1) return true;
    for (int peer = 0; peer < links->rank; peer++) {
        if (links->sockets[peer] != NOT_YET) continue;
        struct sockaddr_un address = address_of(links->key, peer);
        int socket = new_socket(0);
        keep_if(socket >= 0 && !connect(socket, (struct sockaddr *)&address, sizeof address) && is_same_user(socket) &&
                    send(socket, &links->rank, sizeof(int), MSG_NOSIGNAL) == sizeof(int),
                links, peer, socket);
    }
    for (int socket; (socket = accept4(links->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        int peer = 0;
        bool greeted = is_same_user(socket) && recv(socket, &peer, sizeof peer, 0) == sizeof peer;
        keep_if(greeted && peer > links->rank && peer < links->size && links->sockets[peer] == NOT_YET, links, peer,
                socket);
    }
    return links->connected == links->size - 1;
}

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} file_attachment;

static void keep_packet(struct twin_links *links, const packet *got, const struct msghdr *message) {
    twin_post *post = twin_zeroed(sizeof *post);
    post->call = got->call;
    post->call.from = post->call.to = NULL;
    if (got->bytes) {
        int file = -1;
        if (CMSG_FIRSTHDR(message)) memcpy(&file, CMSG_DATA(CMSG_FIRSTHDR(message)), sizeof file);
        post->call.from = mmap(NULL, got->bytes, PROT_READ, MAP_SHARED, file, 0);
        if (post->call.from == MAP_FAILED) twin_out_of_memory();
        post->mapped_bytes = got->bytes;
        close(file);
    }
    *TWIN_PUSH(links->inbox) = (arrival){got->clique_key, post};
}

static bool receive_packet(struct twin_links *links, int peer) {
    packet got;
    file_attachment attachment;
    struct iovec part = {&got, sizeof got};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &attachment, .msg_controllen = sizeof attachment};
    ssize_t bytes = recvmsg(links->sockets[peer], &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (bytes == sizeof got) {
        keep_packet(links, &got, &message);
    } else if (bytes < 0 && errno == ECONNRESET) {
        return true; /* the peer left packets unread; its own may still be queued */
    } else if (bytes >= 0 || (errno != EAGAIN && errno != EINTR)) {
        close(links->sockets[peer]);
        links->sockets[peer] = ENDED;
    }
    return bytes == sizeof got;
}

static void drain(struct twin_links *links) {
    for (int peer = 0; peer < links->size; peer++)
        while (links->sockets[peer] >= 0 && receive_packet(links, peer)) continue;
}

void twin_receive_posts(twin_clique *clique) {
    struct twin_links *links = clique->links;
    drain(links);
    int kept = 0;
    for (int i = 0; i < links->inbox.count; i++) {
        arrival one = links->inbox.items[i];
        if (one.clique_key == clique->key) {
            twin_post_call(&clique->members[one.post->call.rank], one.post);
        } else {
            links->inbox.items[kept++] = one;
        }
    }
    links->inbox.count = kept;
}

void twin_expect_more_from(ncclComm_t member) {
    if (member->is_remote && member->clique->links->sockets[member->process] == ENDED)
        twin_fault("the process of rank %d has ended, and a collective waits for it", member->process);
}

/* A peer that has ended is noticed by whoever needs its next post. */
static void send_packet(struct twin_links *links, int peer, packet *sent, int file) {
    file_attachment attachment = {
        .header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(attachment.bytes + CMSG_LEN(0), &file, sizeof file);
    struct iovec part = {sent, sizeof *sent};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    if (file >= 0) message.msg_control = &attachment, message.msg_controllen = sizeof attachment;
    while (links->sockets[peer] >= 0 && sendmsg(links->sockets[peer], &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 &&
           (errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS)) {
        drain(links);
        usleep(100);
    }
}

static int memory_file(const char *data, size_t bytes) {
    int file = memfd_create("tcc-twin", MFD_CLOEXEC);
    for (ssize_t written = 0; bytes; data += written, bytes -= (size_t)written)
        if ((written = write(file, data, bytes)) <= 0) twin_out_of_memory();
    return file;
}

void twin_send_post(ncclComm_t comm, const twin_post *post) {
    const twin_call *call = &post->call;
    twin_clique *clique = comm->clique;
    if (call->kind == CALL_RECEIVE || (call->kind == CALL_SEND && call->peer == comm->rank)) return;
    int64_t bytes = twin_source_bytes(call, clique->size);
    packet sent = {clique->key, *call, twin_is_backed(call->from, bytes) ? (size_t)bytes : 0};
    int file = sent.bytes ? memory_file(call->from, sent.bytes) : -1;
    for (int rank = 0; rank < clique->size; rank++)
        if (clique->members[rank].is_remote && (call->kind != CALL_SEND || rank == call->peer))
            send_packet(clique->links, clique->members[rank].process, &sent, file);
    if (file >= 0) close(file);
}
