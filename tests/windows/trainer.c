/* Stands in for coord-trainer.exe, whose C++ only Microsoft's headers can compile. It sends its arguments and variables to
   TRAINER_PORT, where the test starts the real trainer for Linux, and then passes on what each side writes.
   It does not exit when its input ends, so only its agent's job object can end it. */
#include <winsock2.h>
#include <windows.h>

static SOCKET server;

static void send_text(const wchar_t *text) {
  static char bytes[1 << 16];
  send(server, bytes, WideCharToMultiByte(CP_UTF8, 0, text, -1, bytes, sizeof bytes, NULL, NULL), 0);
}

static DWORD WINAPI forward_input(void *unused) {
  static char bytes[1 << 16];
  for (DWORD count; ReadFile(GetStdHandle(STD_INPUT_HANDLE), bytes, sizeof bytes, &count, NULL);) send(server, bytes, count, 0);
  return 0;
}

int wmain(int count, wchar_t **arguments, wchar_t **variables) {
  if (_wgetenv(L"TRAINER_EXIT")) ExitProcess(wcstoul(_wgetenv(L"TRAINER_EXIT"), NULL, 16));
  struct sockaddr_in address = {AF_INET, htons(_wtoi(_wgetenv(L"TRAINER_PORT"))), {.S_un.S_addr = htonl(INADDR_LOOPBACK)}};
  WSAStartup(MAKEWORD(2, 2), &(WSADATA){0});
  server = socket(AF_INET, SOCK_STREAM, 0);
  setsockopt(server, IPPROTO_TCP, TCP_NODELAY, (char *)&(int){1}, sizeof(int));
  if (connect(server, (struct sockaddr *)&address, sizeof address)) return 1;

  for (int at = 1; at < count; at++) send_text(arguments[at]);
  send_text(L"");
  for (; *variables; variables++) send_text(*variables);
  send_text(LoadLibraryW(L"c10.dll") ? L"FINDS_LIBTORCH=yes" : L"FINDS_LIBTORCH=no");
  send_text(L"");

  CreateThread(NULL, 0, forward_input, NULL, 0, NULL);
  static char bytes[1 << 16];
  for (int got; (got = recv(server, bytes, sizeof bytes, 0)) > 0;) WriteFile(GetStdHandle(STD_OUTPUT_HANDLE), bytes, got, &(DWORD){0}, NULL);
  ExitProcess(0);
}
