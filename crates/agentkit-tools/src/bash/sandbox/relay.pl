# Passes each connection to a loopback port on to the Unix socket that the argument names.
# It prints the port, and exits when its input closes.
use strict;
use Socket;

socket(my $listener, AF_INET, SOCK_STREAM, 0) or die;
bind($listener, pack_sockaddr_in(0, INADDR_LOOPBACK)) or die;
listen($listener, SOMAXCONN) or die;
syswrite(STDOUT, (unpack_sockaddr_in(getsockname($listener)))[0] . "\n");
$SIG{CHLD} = 'IGNORE';

while (1) {
    my $ready = '';
    vec($ready, $_, 1) = 1 for 0, fileno($listener);
    next if select($ready, undef, undef, undef) < 1;
    exit if vec($ready, 0, 1);
    accept(my $client, $listener) or next;
    next if fork() // 1;

    close($listener);
    socket(my $proxy, AF_UNIX, SOCK_STREAM, 0) or exit;
    connect($proxy, pack_sockaddr_un($ARGV[0])) or exit;
    # One process for each direction, so that neither can block the other.
    my ($from, $to) = (fork() // exit) ? ($client, $proxy) : ($proxy, $client);
    while (sysread($from, my $bytes, 65536)) {
        substr($bytes, 0, syswrite($to, $bytes) // exit, '') while length($bytes);
    }
    shutdown($to, 1);
    exit;
}
