from runs.lifecycle import owners


def test_owner_id_identifies_machine_pid_and_start_time():
    machine, pid, lease_time = owners.create_owner_id().rsplit(" ", 2)

    assert owners.is_owner_alive(f"{machine} {pid} {lease_time}") is True
    assert owners.is_owner_alive(f"{machine} {pid} -10") is False
    assert owners.is_owner_alive(f"another-{machine} {pid} {lease_time}") is None
